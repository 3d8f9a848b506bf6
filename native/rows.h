// The loops over rows, each on one thread.
#pragma once

#include <cstdint>

#include "bags.h"
#include "rounding.h"

namespace recjax {

// In the order of `_RULES` in recjax/embeddings/kernels/cpu.py.
enum class Rule : int32_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kEveryRowAdam, kFtrl };

struct RuleShape {
  int num_states, num_coefficients;
};
inline constexpr RuleShape kRuleShapes[] = {{0, 1}, {1, 2}, {1, 2}, {2, 6}, {2, 6}, {2, 3}};

// The mean square of a bag's gradient times `weight`. In a long bag, most ids occur once in the
// batch and have one weight, so row-wise Adagrad need not work that out again for each.
struct Square {
  float weight, mean;
};

struct Update {
  Rule rule;
  int64_t dim;
  float* state[2];     // [rows, dim], or [rows, 1] for kRowwiseAdagrad; null where unused
  const float* grads;  // [all samples' bags, dim]
  float coefficients[6];
  bool regularised;
  float l2, shrinkage;
  const Square* squares = nullptr;  // [all samples' bags], or null
};

// Fills the samples from `begin` to `end` of `pooled`, which is [num_samples, num_bags, dim].
void PoolSamples(const Bags& bags, const float* table, int64_t dim, int64_t begin, int64_t end,
                 float* pooled);
void PoolSamples(const Bags& bags, const Half* table, int64_t dim, int64_t begin, int64_t end,
                 float* pooled);

// Fills those samples of `squares`, which is [num_samples, num_bags], for each bag's first weight.
void SquareBags(const Bags& bags, const float* grads, int64_t dim, int64_t begin, int64_t end,
                Square* squares);

// Sums the gradients of each run of equal ids, which ascend, and applies the rule to that row.
void UpdateRows(const Update& update, float* table, const Entry* begin, const Entry* end);
void UpdateRows(const Update& update, Half* table, const Rounding& rounding, const Entry* begin,
                const Entry* end);

}  // namespace recjax
