// Plain loops that the compiler vectorises, once for each common width and instruction set.
// Sums have a fixed order and multiply-adds are not fused, so all versions give the same bits.
#include "rows.h"

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#define RECJAX_INLINE __attribute__((always_inline))

namespace recjax {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr int64_t kLinesAhead = 64;
constexpr int kIntoL2 = 2;  // A prefetch's locality; it measured a tenth faster than the default.

// A width is an int64_t, or one of these if it is known at compile time.
template <int64_t kDim>
using Fixed = std::integral_constant<int64_t, kDim>;

#ifdef __x86_64__
// Memory sets the pace from here on, so there is no AVX-512 version.
template <typename Loop, typename Dim>
__attribute__((target("avx2"))) void RunWithAvx2(Loop loop, Dim dim) {
  loop(dim);
}
#endif

template <typename Loop, typename Dim>
void RunOnThisProcessor(Loop loop, Dim dim) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return RunWithAvx2(loop, dim);
#endif
  loop(dim);
}

// Calls `loop(dim)`. The loop and all it calls must be RECJAX_INLINE to get the wider vectors.
template <typename Loop>
void Specialise(int64_t dim, Loop loop) {
  switch (dim) {
    case 1: return RunOnThisProcessor(loop, Fixed<1>{});
    case 8: return RunOnThisProcessor(loop, Fixed<8>{});
    case 16: return RunOnThisProcessor(loop, Fixed<16>{});
    case 32: return RunOnThisProcessor(loop, Fixed<32>{});
    case 64: return RunOnThisProcessor(loop, Fixed<64>{});
    case 128: return RunOnThisProcessor(loop, Fixed<128>{});
    default: return RunOnThisProcessor(loop, dim);
  }
}

// Room for one row: on the stack, and so in registers, if the width is fixed.
template <typename Dim>
struct RowBuffer {
  explicit RowBuffer(Dim) {}
  float* data() { return values; }
  alignas(64) float values[Dim::value];
};
template <>
struct RowBuffer<int64_t> : std::vector<float> {
  using std::vector<float>::vector;
};

inline int64_t RowsAhead(int64_t dim) {
  return std::max<int64_t>(2, kLinesAhead * kLineFloats / std::max(dim, 2 * kLineFloats));
}

RECJAX_INLINE inline void Prefetch(const float* row, int64_t dim) {
  for (int64_t d = 0; d < dim; d += kLineFloats) __builtin_prefetch(row + d, 0, kIntoL2);
  if (dim % kLineFloats && kLineFloats % dim) __builtin_prefetch(row + dim - 1, 0, kIntoL2);
}

RECJAX_INLINE inline void Clear(float* sum, int64_t dim) {
#pragma omp simd
  for (int64_t d = 0; d < dim; ++d) sum[d] = 0;
}

RECJAX_INLINE inline void AddScaled(float* sum, const float* row, float weight, int64_t dim) {
#pragma omp simd
  for (int64_t d = 0; d < dim; ++d) sum[d] += weight * row[d];
}

RECJAX_INLINE inline float MeanSquare(const float* g, int64_t dim) {
  float lanes[8] = {};
  int64_t d = 0;
  for (; d + 8 <= dim; d += 8) {
#pragma omp simd
    for (int lane = 0; lane < 8; ++lane) lanes[lane] += g[d + lane] * g[d + lane];
  }
  float sum = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
              ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
  for (; d < dim; ++d) sum += g[d] * g[d];
  return sum / dim;
}

// The `update` methods of recjax/embeddings/rules.py, which documents them.
RECJAX_INLINE inline void ApplyRule(const Update& u, int64_t id, float* g, int64_t dim) {
  float* w = u.table + id * dim;
  if (u.regularised) {
    const float l2 = u.l2, shrinkage = u.rule == Rule::kEveryRowAdam ? 0 : u.shrinkage;
#pragma omp simd
    for (int64_t d = 0; d < dim; ++d) {
      g[d] += l2 * w[d];
      w[d] -= shrinkage * w[d];
    }
  }
  switch (u.rule) {
    case Rule::kSgd: {
      return AddScaled(w, g, -u.coefficients[0], dim);
    }
    case Rule::kAdagrad: {
      const float rate = u.coefficients[0], eps = u.coefficients[1];
      float* s = u.state[0] + id * dim;
#pragma omp simd
      for (int64_t d = 0; d < dim; ++d) {
        s[d] += g[d] * g[d];
        w[d] -= rate * g[d] / (std::sqrt(s[d]) + eps);
      }
      return;
    }
    case Rule::kRowwiseAdagrad: {
      const float rate = u.coefficients[0], eps = u.coefficients[1];
      const float s = u.state[0][id] += MeanSquare(g, dim);
      return AddScaled(w, g, -rate / (std::sqrt(s) + eps), dim);
    }
    case Rule::kAdam: {
      const float step_size = u.coefficients[0], eps = u.coefficients[1];
      const float b1 = u.coefficients[2], gain1 = u.coefficients[3];
      const float b2 = u.coefficients[4], gain2 = u.coefficients[5];
      float *m = u.state[0] + id * dim, *v = u.state[1] + id * dim;
#pragma omp simd
      for (int64_t d = 0; d < dim; ++d) {
        m[d] = b1 * m[d] + gain1 * g[d];
        v[d] = b2 * v[d] + gain2 * g[d] * g[d];
        w[d] -= step_size * m[d] / (std::sqrt(v[d]) + eps);
      }
      return;
    }
    case Rule::kEveryRowAdam: {
      const float gain1 = u.coefficients[3], gain2 = u.coefficients[5];
      const float sign = u.regularised ? -1 : 1;
      float *m = u.state[0] + id * dim, *v = u.state[1] + id * dim;
#pragma omp simd
      for (int64_t d = 0; d < dim; ++d) {
        m[d] += gain1 * g[d];
        v[d] = sign * (v[d] + gain2 * g[d] * g[d]);
      }
      return;
    }
    case Rule::kFtrl: {
      const float rate = u.coefficients[0], threshold = u.coefficients[1];
      const float damping = u.coefficients[2];
      float *n = u.state[0] + id * dim, *z = u.state[1] + id * dim;
#pragma omp simd
      for (int64_t d = 0; d < dim; ++d) {
        const float accumulator = n[d] + g[d] * g[d], root = std::sqrt(accumulator);
        const float linear = z[d] + rate * g[d] - (root - std::sqrt(n[d])) * w[d];
        const float raised = linear < -threshold ? -threshold : linear;
        w[d] = ((raised > threshold ? threshold : raised) - linear) / (damping + root);
        n[d] = accumulator;
        z[d] = linear;
      }
      return;
    }
  }
}

RECJAX_INLINE inline void PrefetchEntry(const Update& u, const Entry& entry, int64_t dim) {
  Prefetch(u.grads + entry.bag * dim, dim);
  Prefetch(u.table + entry.id * dim, dim);
  if (u.rule == Rule::kRowwiseAdagrad) return Prefetch(u.state[0] + entry.id, 1);
  if (u.state[0]) Prefetch(u.state[0] + entry.id * dim, dim);
  if (u.state[1]) Prefetch(u.state[1] + entry.id * dim, dim);
}

}  // namespace

void PoolSamples(const Bags& bags, const float* table, int64_t dim, int64_t begin, int64_t end,
                 float* pooled) {
  Specialise(dim, [=](auto dim) RECJAX_INLINE {
    RowBuffer<decltype(dim)> buffer(dim);
    float* sum = buffer.data();
    float* out = pooled + begin * bags.num_bags * dim;
    const int64_t ahead = RowsAhead(dim), last = end * bags.num_columns - 1;
    for (int64_t sample = begin, i = begin * bags.num_columns; sample < end; ++sample) {
      for (int64_t bag = 0; bag < bags.num_bags; ++bag, out += dim) {
        Clear(sum, dim);
        for (const int64_t bag_end = i + bags.sizes[bag]; i < bag_end; ++i) {
          const uint32_t id = bags.ids[i], later = bags.ids[std::min(i + ahead, last)];
          if (later < bags.num_rows) Prefetch(table + later * dim, dim);
          if (id < bags.num_rows) AddScaled(sum, table + id * dim, bags.weights[i], dim);
        }
#pragma omp simd
        for (int64_t d = 0; d < int64_t{dim}; ++d) out[d] = sum[d];
      }
    }
  });
}

void UpdateRows(const Update& update, const Entry* begin, const Entry* end) {
  Specialise(update.dim, [=](auto dim) RECJAX_INLINE {
    RowBuffer<decltype(dim)> buffer(dim);
    float* sum = buffer.data();
    const int64_t ahead = RowsAhead(dim);
    for (const Entry* entry = begin; entry < end;) {
      const uint32_t id = entry->id;
      Clear(sum, dim);
      do {
        if (end - entry > ahead) PrefetchEntry(update, entry[ahead], dim);
        AddScaled(sum, update.grads + entry->bag * dim, entry->weight, dim);
      } while (++entry < end && entry->id == id);
      ApplyRule(update, id, sum, dim);
    }
  });
}

}  // namespace recjax
