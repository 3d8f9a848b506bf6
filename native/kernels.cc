// The XLA handlers of the `cpu` back end: they check shapes and share the work among threads.
#include <algorithm>
#include <iterator>
#include <numeric>

#include "export.h"
#include "pages.h"
#include "parallel.h"
#include "rows.h"
#include "sort.h"
#include "xla/ffi/api/ffi.h"

namespace recjax {
namespace {

namespace ffi = xla::ffi;
using Matrix = ffi::BufferR2<ffi::F32>;
using Ids = ffi::BufferR2<ffi::S32>;
using Vectors = ffi::BufferR3<ffi::F32>;
using BagSizes = ffi::Span<const int32_t>;

// Waking a thread takes about as long as reading this many cache lines.
constexpr int64_t kLinesPerTask = 1 << 13;

// XLA keeps a step's temporaries in one block, which from this size on glibc maps afresh for every
// step. On small pages, its faults took a sixth of a large step's time.
constexpr size_t kFreshBytes = size_t{32} << 20;
// Steps that pool less than this are too short to be worth a look at their block.
constexpr size_t kLargeLookupBytes = size_t{2} << 20;

int64_t CountRowTasks(ffi::ThreadPool& pool, int64_t num_ids, int64_t dim) {
  return CountTasks(pool, num_ids * ((dim + 15) / 16), kLinesPerTask);
}

bool HasShape(const Matrix& array, int64_t num_rows, int64_t dim) {
  return array.dimensions()[0] == num_rows && array.dimensions()[1] == dim;
}

ffi::ErrorOr<Bags> ReadBags(const Matrix& table, const Ids& ids, const Matrix& weights,
                            const Vectors& vectors, BagSizes sizes) {
  const int64_t num_samples = ids.dimensions()[0], num_columns = ids.dimensions()[1];
  const int64_t num_bags = sizes.size();
  const auto shape = vectors.dimensions();
  if (!HasShape(weights, num_samples, num_columns) ||
      std::any_of(sizes.begin(), sizes.end(), [](int32_t size) { return size < 0; }) ||
      std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) != num_columns ||
      shape[0] != num_samples || shape[1] != num_bags || shape[2] != table.dimensions()[1]) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "ids and weights must be [batch, sum(bag_sizes)], and gradients [batch, bags, dim]"));
  }
  if (num_samples * std::max(num_columns, num_bags) > UINT32_MAX) {
    return ffi::Unexpected(
        ffi::Error::InvalidArgument("one call takes fewer than 2^32 ids; use a smaller batch"));
  }
  const uint32_t num_rows = std::min(table.dimensions()[0], int64_t{1} << 31);
  return Bags{ids.typed_data(), weights.typed_data(), sizes.begin(), num_samples,
              num_columns,      num_bags,             num_rows};
}

ffi::Error RunLookup(ffi::ThreadPool pool, Matrix table, Ids ids, Matrix weights,
                     ffi::Result<Vectors> pooled, BagSizes sizes) {
  const ffi::ErrorOr<Bags> bags = ReadBags(table, ids, weights, *pooled, sizes);
  if (bags.has_error()) return bags.error();
  if (pooled->size_bytes() >= kLargeLookupBytes) {
    AdviseHugePagesAround(pooled->typed_data(), kFreshBytes);
  }
  const int64_t dim = table.dimensions()[1];
  const int64_t num_tasks = CountRowTasks(pool, bags->num_ids(), dim);
  ParallelFor(pool, num_tasks, [&](int64_t task) {
    PoolSamples(*bags, table.typed_data(), dim, bags->num_samples * task / num_tasks,
                bags->num_samples * (task + 1) / num_tasks, pooled->typed_data());
  });
  return ffi::Error::Success();
}

// The table and its state are read through the results, which alias the remaining arguments.
ffi::Error RunUpdate(ffi::ThreadPool pool, Ids ids, Matrix weights, Vectors grads,
                     ffi::BufferR1<ffi::F32> coefficients, ffi::RemainingArgs,
                     ffi::Result<Matrix> table, ffi::RemainingRets state, BagSizes sizes,
                     int32_t rule) {
  const ffi::ErrorOr<Bags> bags = ReadBags(*table, ids, weights, grads, sizes);
  if (bags.has_error()) return bags.error();
  const int64_t num_rows = table->dimensions()[0], dim = table->dimensions()[1];
  const int num_states = state.size(), num_coefficients = coefficients.element_count();
  const bool is_known = static_cast<size_t>(rule) < std::size(kRuleShapes);
  const int num_own = is_known ? kRuleShapes[rule].num_coefficients : 0;
  const bool regularised = num_coefficients == num_own + 2;
  if (!is_known || num_states != kRuleShapes[rule].num_states ||
      (num_coefficients != num_own && !regularised)) {
    return ffi::Error::InvalidArgument("the state or the coefficients are not this rule's");
  }
  const float* numbers = coefficients.typed_data();
  Update update{static_cast<Rule>(rule), dim, table->typed_data(), {}, grads.typed_data(), {},
                regularised, regularised ? numbers[num_own] : 0,
                regularised ? numbers[num_own + 1] : 0};
  std::copy_n(numbers, num_own, update.coefficients);
  for (int i = 0; i < num_states; ++i) {
    auto array = state.get<Matrix>(i);
    if (array.has_error()) return array.error();
    if (!HasShape(**array, num_rows, update.rule == Rule::kRowwiseAdagrad ? 1 : dim)) {
      return ffi::Error::InvalidArgument("the state's shape does not match the table's");
    }
    update.state[i] = (*array)->typed_data();
  }

  const SortedEntries sorted = SortEntries(pool, *bags);
  const Entry *begin = sorted.entries.get(), *end = begin + sorted.size;
  const int64_t num_tasks = CountRowTasks(pool, sorted.size, dim);
  // A task starts at the first occurrence of an id, so each row has one writer.
  const auto start_of = [&](int64_t task) {
    const Entry* cut = begin + sorted.size * task / num_tasks;
    if (cut == end) return end;
    return std::partition_point(begin, cut, [&](const Entry& entry) { return entry.id < cut->id; });
  };
  ParallelFor(pool, num_tasks,
              [&](int64_t task) { UpdateRows(update, start_of(task), start_of(task + 1)); });
  return ffi::Error::Success();
}

// A table must ask for huge pages before its first write; moving onto them later takes seconds.
ffi::Error RunFill(ffi::ThreadPool pool, ffi::Result<Matrix> array, float value) {
  float* data = array->typed_data();
  const int64_t size = array->element_count();
  const int64_t num_tasks = CountTasks(pool, size / 16, kLinesPerTask);
  AdviseHugePages(data, array->size_bytes());
  ParallelFor(pool, num_tasks, [&](int64_t task) {
    std::fill(data + size * task / num_tasks, data + size * (task + 1) / num_tasks, value);
  });
  return ffi::Error::Success();
}

// No exception may cross into XLA.
template <auto kRun, typename... Args>
ffi::Error ReportingOutOfMemory(Args... args) {
  try {
    return kRun(args...);
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "the cpu kernel ran out of memory");
  }
}

}  // namespace

RECJAX_EXPORT XLA_FFI_Error* recjax_fill(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .Ret<Matrix>()
          .Attr<float>("value")
          .To([](auto... args) { return ReportingOutOfMemory<RunFill>(args...); })
          .release();
  return handler->Call(frame);
}

RECJAX_EXPORT XLA_FFI_Error* recjax_lookup(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .Arg<Matrix>()
          .Arg<Ids>()
          .Arg<Matrix>()
          .Ret<Vectors>()
          .Attr<BagSizes>("bag_sizes")
          .To([](auto... args) { return ReportingOutOfMemory<RunLookup>(args...); })
          .release();
  return handler->Call(frame);
}

RECJAX_EXPORT XLA_FFI_Error* recjax_update(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .Arg<Ids>()
          .Arg<Matrix>()
          .Arg<Vectors>()
          .Arg<ffi::BufferR1<ffi::F32>>()
          .RemainingArgs()
          .Ret<Matrix>()
          .RemainingRets()
          .Attr<BagSizes>("bag_sizes")
          .Attr<int32_t>("rule")
          .To([](auto... args) { return ReportingOutOfMemory<RunUpdate>(args...); })
          .release();
  return handler->Call(frame);
}

}  // namespace recjax
