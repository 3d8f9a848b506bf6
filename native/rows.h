// The loops over rows, each on one thread.
#pragma once

#include <cstdint>

#include "bags.h"

namespace recjax {

// In the order of `_RULES` in recjax/embeddings/kernels/cpu.py.
enum class Rule : int32_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kEveryRowAdam, kFtrl };

struct RuleShape {
  int num_states, num_coefficients;
};
inline constexpr RuleShape kRuleShapes[] = {{0, 1}, {1, 2}, {1, 2}, {2, 6}, {2, 6}, {2, 3}};

struct Update {
  Rule rule;
  int64_t dim;
  float* table;        // [rows, dim]
  float* state[2];     // [rows, dim], or [rows, 1] for kRowwiseAdagrad; null where unused
  const float* grads;  // [all samples' bags, dim]
  float coefficients[6];
  bool regularised;
  float l2, shrinkage;
};

// Fills the samples from `begin` to `end` of `pooled`, which is [num_samples, num_bags, dim].
void PoolSamples(const Bags& bags, const float* table, int64_t dim, int64_t begin, int64_t end,
                 float* pooled);

// Sums the gradients of each run of equal ids, and applies the rule to that row.
void UpdateRows(const Update& update, const Entry* begin, const Entry* end);

}  // namespace recjax
