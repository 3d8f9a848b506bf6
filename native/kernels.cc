// The XLA handlers of the `cpu` back end: they check shapes and share the work among threads.
#include <algorithm>
#include <cstring>
#include <iterator>
#include <numeric>
#include <vector>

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
using Table = ffi::AnyBuffer;  // A matrix of float32 or bfloat16.
using Words = ffi::BufferR2<ffi::U32>;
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

// From this mean size of a bag on, `Square`s save more than they cost.
constexpr int64_t kLongBag = 4;

int64_t CountRowTasks(ffi::ThreadPool& pool, int64_t num_ids, int64_t dim) {
  return CountTasks(pool, num_ids * ((dim + 15) / 16), kLinesPerTask);
}

template <typename Array>
bool HasShape(const Array& array, int64_t num_rows, int64_t dim) {
  return array.dimensions()[0] == num_rows && array.dimensions()[1] == dim;
}

bool IsHalf(const Table& table) { return table.element_type() == ffi::BF16; }

bool IsTable(const Table& table) {
  return table.dimensions().size() == 2 && (IsHalf(table) || table.element_type() == ffi::F32);
}

template <typename Value>
Value* RowsOf(const Table& table) {
  return static_cast<Value*>(table.untyped_data());
}

constexpr char kNoTable[] = "a table must be a matrix of float32 or bfloat16";

// The arguments from `first` on are the fields of `Rounding` in recjax/embeddings/rounding.py.
ffi::ErrorOr<Rounding> ReadRounding(const Table& table, ffi::RemainingArgs args, size_t first) {
  const auto salt = args.get<ffi::BufferR0<ffi::U32>>(first);
  const auto pieces = args.get<Words>(first + 1), multipliers = args.get<Words>(first + 2);
  const auto tags = args.get<Matrix>(first + 3);
  const int64_t count = pieces.has_value() ? pieces->dimensions()[1] : 0;
  const bool has_tags = args.size() > first + 3;
  if (salt.has_error() || count == 0 || pieces->dimensions()[0] != 3 || multipliers.has_error() ||
      !HasShape(*multipliers, count, table.dimensions()[1]) ||
      (has_tags && (tags.has_error() || !HasShape(*tags, table.dimensions()[0], 1)))) {
    return ffi::Unexpected(
        ffi::Error::InvalidArgument("the rounding is missing or does not match the table"));
  }
  const uint32_t* words = pieces->typed_data();
  return Rounding{*salt->typed_data(), count, words, words + count, words + 2 * count,
                  multipliers->typed_data(), has_tags ? tags->typed_data() : nullptr};
}

ffi::ErrorOr<Bags> ReadBags(const Table& table, const Ids& ids, const Matrix& weights,
                            const Vectors& vectors, BagSizes sizes) {
  if (!IsTable(table)) return ffi::Unexpected(ffi::Error::InvalidArgument(kNoTable));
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

ffi::Error RunLookup(ffi::ThreadPool pool, Table table, Ids ids, Matrix weights,
                     ffi::Result<Vectors> pooled, BagSizes sizes) {
  const ffi::ErrorOr<Bags> bags = ReadBags(table, ids, weights, *pooled, sizes);
  if (bags.has_error()) return bags.error();
  if (pooled->size_bytes() >= kLargeLookupBytes) {
    AdviseHugePagesAround(pooled->typed_data(), kFreshBytes);
  }
  const int64_t dim = table.dimensions()[1];
  const int64_t num_tasks = CountRowTasks(pool, bags->num_ids(), dim);
  ParallelFor(pool, num_tasks, [&](int64_t task) {
    const auto pool_from = [&](const auto* rows) {
      PoolSamples(*bags, rows, dim, bags->num_samples * task / num_tasks,
                  bags->num_samples * (task + 1) / num_tasks, pooled->typed_data());
    };
    IsHalf(table) ? pool_from(RowsOf<Half>(table)) : pool_from(RowsOf<float>(table));
  });
  return ffi::Error::Success();
}

// The table and its state are read through the results, which alias the remaining arguments.
// After those come the arrays that a bfloat16 table is rounded with.
ffi::Error RunUpdate(ffi::ThreadPool pool, Ids ids, Matrix weights, Vectors grads,
                     ffi::BufferR1<ffi::F32> coefficients, ffi::RemainingArgs others,
                     ffi::Result<Table> table, ffi::RemainingRets state, BagSizes sizes,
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
  Update update{static_cast<Rule>(rule), dim, {}, grads.typed_data(), {},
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
  const auto rounding = IsHalf(*table) ? ReadRounding(*table, others, 1 + num_states)
                                       : ffi::ErrorOr<Rounding>(Rounding{});
  if (rounding.has_error()) return rounding.error();

  std::vector<Square> squares;
  if (update.rule == Rule::kRowwiseAdagrad && !regularised &&
      bags->num_columns >= kLongBag * bags->num_bags) {
    squares.resize(bags->num_samples * bags->num_bags);
    update.squares = squares.data();
    const int64_t num_tasks = CountRowTasks(pool, squares.size(), dim);
    ParallelFor(pool, num_tasks, [&](int64_t task) {
      SquareBags(*bags, update.grads, dim, bags->num_samples * task / num_tasks,
                 bags->num_samples * (task + 1) / num_tasks, squares.data());
    });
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
  ParallelFor(pool, num_tasks, [&](int64_t task) {
    const Entry *first = start_of(task), *stop = start_of(task + 1);
    if (IsHalf(*table)) return UpdateRows(update, RowsOf<Half>(*table), *rounding, first, stop);
    UpdateRows(update, RowsOf<float>(*table), first, stop);
  });
  return ffi::Error::Success();
}

// A table must ask for huge pages before its first write; moving onto them later takes seconds.
ffi::Error RunFill(ffi::ThreadPool pool, ffi::Result<Table> array, float value) {
  if (!IsTable(*array)) return ffi::Error::InvalidArgument(kNoTable);
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const int64_t size = array->element_count();
  const int64_t num_tasks = CountTasks(pool, size / 16, kLinesPerTask);
  AdviseHugePages(array->untyped_data(), array->size_bytes());
  ParallelFor(pool, num_tasks, [&](int64_t task) {
    const auto fill = [&](auto* data, auto with) {
      std::fill(data + size * task / num_tasks, data + size * (task + 1) / num_tasks, with);
    };
    IsHalf(*array) ? fill(RowsOf<Half>(*array), static_cast<Half>(bits >> 16))
                   : fill(RowsOf<float>(*array), value);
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
          .Ret<Table>()
          .Attr<float>("value")
          .To([](auto... args) { return ReportingOutOfMemory<RunFill>(args...); })
          .release();
  return handler->Call(frame);
}

RECJAX_EXPORT XLA_FFI_Error* recjax_lookup(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .Arg<Table>()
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
          .Ret<Table>()
          .RemainingRets()
          .Attr<BagSizes>("bag_sizes")
          .Attr<int32_t>("rule")
          .To([](auto... args) { return ReportingOutOfMemory<RunUpdate>(args...); })
          .release();
  return handler->Call(frame);
}

}  // namespace recjax
