// Plain loops that the compiler vectorises, once for each common width and instruction set.
// Sums have a fixed order and multiply-adds are not fused, so all versions give the same bits.
#include "rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <vector>

#define RECJAX_INLINE __attribute__((always_inline))

namespace recjax {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kLinesAhead = 64;
// A prefetch's locality. For rows from memory, the second measured a tenth faster.
constexpr int kIntoL1 = 3, kIntoL2 = 2;

// A width is an int64_t, or one of these if it is known at compile time.
template <int64_t kDim>
using Fixed = std::integral_constant<int64_t, kDim>;

#ifdef __x86_64__
template <typename Loop, typename Dim>
__attribute__((target("avx2"))) void RunWithAvx2(Loop loop, Dim dim) {
  loop(dim);
}

// Only for bfloat16 rows, whose conversions take time. For floats, memory sets the pace.
template <typename Loop, typename Dim>
__attribute__((target("avx512f,avx512bw,avx512vl"))) void RunWithAvx512(Loop loop, Dim dim) {
  loop(dim);
}
#endif

template <typename Value, typename Loop, typename Dim>
void RunOnThisProcessor(Loop loop, Dim dim) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<Value, Half>) {
    if (dim >= 32 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      return RunWithAvx512(loop, dim);
    }
  }
  if (__builtin_cpu_supports("avx2")) return RunWithAvx2(loop, dim);
#endif
  loop(dim);
}

// Calls `loop(dim)`, which works on rows of `Value`. The loop and all it calls must be
// RECJAX_INLINE to get the wider vectors.
template <typename Value, typename Loop>
void Specialise(int64_t dim, Loop loop) {
  switch (dim) {
    case 1: return RunOnThisProcessor<Value>(loop, Fixed<1>{});
    case 8: return RunOnThisProcessor<Value>(loop, Fixed<8>{});
    case 16: return RunOnThisProcessor<Value>(loop, Fixed<16>{});
    case 32: return RunOnThisProcessor<Value>(loop, Fixed<32>{});
    case 64: return RunOnThisProcessor<Value>(loop, Fixed<64>{});
    case 128: return RunOnThisProcessor<Value>(loop, Fixed<128>{});
    default: return RunOnThisProcessor<Value>(loop, dim);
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

template <typename Value>
int64_t RowsAhead(const Value*, int64_t dim) {
  const int64_t row_bytes = dim * sizeof(Value);
  return std::max<int64_t>(2, kLinesAhead * kLineBytes / std::max(row_bytes, 2 * kLineBytes));
}

template <int kLocality = kIntoL2, typename Value>
RECJAX_INLINE inline void Prefetch(const Value* row, int64_t dim) {
  constexpr int64_t kLine = kLineBytes / sizeof(Value);
  for (int64_t d = 0; d < dim; d += kLine) __builtin_prefetch(row + d, 0, kLocality);
  if (dim % kLine && kLine % dim) __builtin_prefetch(row + dim - 1, 0, kLocality);
}

template <typename To, typename From>
RECJAX_INLINE inline To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

RECJAX_INLINE inline float Widen(float value) { return value; }
RECJAX_INLINE inline float Widen(Half value) { return BitCast<float>(uint32_t{value} << 16); }

// Noise could carry a NaN's bits over into those of a zero.
RECJAX_INLINE inline Half Narrow(float value, uint32_t noise) {
  return (BitCast<uint32_t>(value) + (value == value ? noise : 0)) >> 16;
}

RECJAX_INLINE inline void Clear(float* sum, int64_t dim) {
#pragma omp simd
  for (int64_t d = 0; d < dim; ++d) sum[d] = 0;
}

// `Clear` and then `AddScaled`. Adding to 0 turns -0 into 0.
RECJAX_INLINE inline void StartSum(float* sum, const float* row, float weight, int64_t dim) {
#pragma omp simd
  for (int64_t d = 0; d < dim; ++d) sum[d] = 0.0f + weight * row[d];
}

template <typename Value>
RECJAX_INLINE inline void AddScaled(float* sum, const Value* row, float weight, int64_t dim) {
#pragma omp simd
  for (int64_t d = 0; d < dim; ++d) sum[d] += weight * Widen(row[d]);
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

// The `update` methods of recjax/embeddings/rules.py, which documents them. `square` is that of
// `g`, or null.
RECJAX_INLINE inline void ApplyRule(const Update& u, int64_t id, float* w, float* g,
                                    const Square* square, int64_t dim) {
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
      const float s = u.state[0][id] += square ? square->mean : MeanSquare(g, dim);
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

RECJAX_INLINE inline void PrefetchState(const Update& u, uint32_t id, int64_t dim) {
  if (u.rule == Rule::kSgd) return;
  if (u.rule == Rule::kRowwiseAdagrad) return Prefetch(u.state[0] + id, 1);
  Prefetch(u.state[0] + id * dim, dim);
  if (u.state[1]) Prefetch(u.state[1] + id * dim, dim);
}

// The two kinds of table. `Change` takes ascending ids, and calls `change` on the row's floats.
struct FloatRows {
  using Value = float;
  float* table;

  RECJAX_INLINE void PrefetchRow(uint32_t id, int64_t dim) const {
    Prefetch(table + id * dim, dim);
  }

  template <typename Function>
  RECJAX_INLINE void Change(uint32_t id, int64_t dim, float*, Function change) {
    change(table + id * dim);
  }
};

struct HalfRows {
  using Value = Half;
  Half* table;
  Rounding rounding;
  int64_t piece = 0;

  RECJAX_INLINE void PrefetchRow(uint32_t id, int64_t dim) const {
    Prefetch(table + id * dim, dim);
    if (rounding.tags) Prefetch(rounding.tags + id, 1);
  }

  template <typename Function>
  RECJAX_INLINE void Change(uint32_t id, int64_t dim, float* w, Function change) {
    piece = rounding.Advance(piece, id);
    const uint32_t word = rounding.Word(piece, id);
    const uint32_t* multipliers = rounding.multipliers + piece * dim;
    Half* row = table + id * dim;
#pragma omp simd
    for (int64_t d = 0; d < dim; ++d) w[d] = Widen(row[d]);
    change(w);
#pragma omp simd
    for (int64_t d = 0; d < dim; ++d) row[d] = Narrow(w[d], word * multipliers[d] >> 16);
  }
};

template <typename Rows, typename Dim>
RECJAX_INLINE inline void UpdateEach(const Update u, Rows rows, Dim dim, const Entry* entry,
                                     const Entry* end) {
  RowBuffer<Dim> sum_buffer(dim), row_buffer(dim);
  float* sum = sum_buffer.data();
  const int64_t ahead = RowsAhead(u.grads, dim);
  const auto prefetch = [&]() RECJAX_INLINE {
    if (end - entry <= ahead) return;
    const uint32_t later = entry[ahead].id, bag = entry[ahead / 2].bag;
    rows.PrefetchRow(later, dim);
    PrefetchState(u, later, dim);
    Prefetch<kIntoL1>(u.grads + bag * dim, dim);
    if (u.squares) __builtin_prefetch(u.squares + bag);
  };
  while (entry < end) {
    prefetch();
    const auto [id, bag, weight] = *entry++;
    const auto apply = [&, id = id](const Square* square) RECJAX_INLINE {
      rows.Change(id, dim, row_buffer.data(),
                  [&](float* w) RECJAX_INLINE { ApplyRule(u, id, w, sum, square, dim); });
    };
    StartSum(sum, u.grads + bag * dim, weight, dim);
    if (u.squares && (entry == end || entry->id != id) && u.squares[bag].weight == weight) {
      apply(u.squares + bag);
      continue;
    }
    for (; entry < end && entry->id == id; ++entry) {
      prefetch();
      AddScaled(sum, u.grads + entry->bag * dim, entry->weight, dim);
    }
    apply(nullptr);
  }
}

// With its rule known at compile time, the loop keeps a row and its gradient in registers.
template <Rule kRule, typename Rows>
void UpdateBy(const Update& update, Rows rows, const Entry* begin, const Entry* end) {
  Specialise<typename Rows::Value>(update.dim, [=](auto dim) RECJAX_INLINE {
    Update u = update;
    u.rule = kRule;
    u.regularised = false;
    if (kRule != Rule::kRowwiseAdagrad) u.squares = nullptr;
    UpdateEach(u, rows, dim, begin, end);
  });
}

template <typename Rows>
void UpdateAll(const Update& update, Rows rows, const Entry* begin, const Entry* end) {
  if (!update.regularised && update.rule == Rule::kSgd) {
    return UpdateBy<Rule::kSgd>(update, rows, begin, end);
  }
  if (!update.regularised && update.rule == Rule::kRowwiseAdagrad) {
    return UpdateBy<Rule::kRowwiseAdagrad>(update, rows, begin, end);
  }
  Specialise<typename Rows::Value>(update.dim, [=](auto dim) RECJAX_INLINE {
    Update u = update;
    u.squares = nullptr;
    UpdateEach(u, rows, dim, begin, end);
  });
}

template <typename Value>
void Pool(const Bags& bags, const Value* table, int64_t dim, int64_t begin, int64_t end,
          float* pooled) {
  Specialise<Value>(dim, [=](auto dim) RECJAX_INLINE {
    RowBuffer<decltype(dim)> buffer(dim);
    float* sum = buffer.data();
    float* out = pooled + begin * bags.num_bags * dim;
    const int64_t ahead = RowsAhead(table, dim), last = end * bags.num_columns - 1;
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

}  // namespace

void PoolSamples(const Bags& bags, const float* table, int64_t dim, int64_t begin, int64_t end,
                 float* pooled) {
  Pool(bags, table, dim, begin, end, pooled);
}

void PoolSamples(const Bags& bags, const Half* table, int64_t dim, int64_t begin, int64_t end,
                 float* pooled) {
  Pool(bags, table, dim, begin, end, pooled);
}

void SquareBags(const Bags& bags, const float* grads, int64_t dim, int64_t begin, int64_t end,
                Square* squares) {
  Specialise<float>(dim, [=](auto dim) RECJAX_INLINE {
    RowBuffer<decltype(dim)> buffer(dim);
    for (int64_t sample = begin, i = begin * bags.num_columns; sample < end; ++sample) {
      for (int64_t bag = 0; bag < bags.num_bags; i += bags.sizes[bag++]) {
        const int64_t row = sample * bags.num_bags + bag;
        const float weight = bags.sizes[bag] ? bags.weights[i] : 0;
        StartSum(buffer.data(), grads + row * dim, weight, dim);
        squares[row] = {weight, MeanSquare(buffer.data(), dim)};
      }
    }
  });
}

void UpdateRows(const Update& update, float* table, const Entry* begin, const Entry* end) {
  UpdateAll(update, FloatRows{table}, begin, end);
}

void UpdateRows(const Update& update, Half* table, const Rounding& rounding, const Entry* begin,
                const Entry* end) {
  UpdateAll(update, HalfRows{table, rounding}, begin, end);
}

}  // namespace recjax
