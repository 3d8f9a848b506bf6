// A radix sort: one pass deals the ids by their high bits into buckets that fit the cache, and
// each bucket is then sorted by its low bits.
#include "sort.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "parallel.h"

namespace recjax {
namespace {

constexpr int64_t kIdsPerTask = 1 << 14;
constexpr int64_t kIdsPerBucket = 1 << 13;
constexpr int kMaxBucketBits = 10;
constexpr int kMaxDigitBits = 11;

int BitWidth(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

struct Digit {
  int shift;
  uint32_t mask;
  uint32_t operator()(const Entry& entry) const { return entry.id >> shift & mask; }
};

// Both loops load a group of digits before they store anything. Where speculative store bypass is
// off, as on many cloud machines, a load waits until every earlier store has its address.
constexpr int kGroup = 8;

void Count(const Entry* from, int64_t size, Digit digit, uint32_t* counts) {
  for (; size >= kGroup; size -= kGroup, from += kGroup) {
    uint32_t digits[kGroup];
    for (int i = 0; i < kGroup; ++i) digits[i] = digit(from[i]);
    for (int i = 0; i < kGroup; ++i) ++counts[digits[i]];
  }
  for (int i = 0; i < size; ++i) ++counts[digit(from[i])];
}

// The same for ids, any of which may be out of range; those are counted at `counts[outside]`.
void CountIds(const int32_t* ids, int64_t size, uint32_t num_rows, int shift, uint32_t outside,
              uint32_t* counts) {
  const auto digit = [=](uint32_t id) { return id < num_rows ? id >> shift : outside; };
  for (; size >= kGroup; size -= kGroup, ids += kGroup) {
    uint32_t digits[kGroup];
    for (int i = 0; i < kGroup; ++i) digits[i] = digit(ids[i]);
    for (int i = 0; i < kGroup; ++i) ++counts[digits[i]];
  }
  for (int i = 0; i < size; ++i) ++counts[digit(ids[i])];
}

// `to` needs room for kGroup more entries, which are only prefetched.
void Deal(const Entry* from, int64_t size, Digit digit, uint32_t* next, Entry* to) {
  for (; size >= kGroup; size -= kGroup, from += kGroup) {
    uint32_t places[kGroup];
    for (int i = 0; i < kGroup; ++i) places[i] = digit(from[i]);
    for (int i = 0; i < kGroup; ++i) places[i] = next[places[i]]++;
    for (int i = 0; i < kGroup; ++i) {
      to[places[i]] = from[i];
      __builtin_prefetch(to + places[i] + kGroup, 1);
    }
  }
  for (int i = 0; i < size; ++i) to[next[digit(from[i])]++] = from[i];
}

// Calls `visit(entries, size)` on the ids in range of one part of the batch, a block at a time.
template <typename Visit>
void ForEachBlock(const Bags bags, int64_t part, int64_t num_parts, Visit visit) {
  constexpr int kBlock = 256;
  Entry block[kBlock];
  int size = 0;
  const int64_t end = bags.num_samples * (part + 1) / num_parts;
  for (int64_t sample = bags.num_samples * part / num_parts; sample < end; ++sample) {
    int64_t i = sample * bags.num_columns;
    for (int64_t bag = 0; bag < bags.num_bags; ++bag) {
      const uint32_t grad_row = sample * bags.num_bags + bag;
      for (const int64_t bag_end = i + bags.sizes[bag]; i < bag_end; ++i) {
        const uint32_t id = bags.ids[i];
        if (id >= bags.num_rows) continue;
        block[size++] = {id, grad_row, bags.weights[i]};
        if (size == kBlock) visit(block, std::exchange(size, 0));
      }
    }
  }
  visit(block, size);
}

void SortBucket(Entry* entries, int64_t size, int num_bits) {
  if (size < 2 || num_bits == 0) return;
  const int widest = std::clamp(BitWidth(size), 4, kMaxDigitBits);
  const int num_passes = (num_bits + widest - 1) / widest;
  const int digit_bits = (num_bits + num_passes - 1) / num_passes;
  const uint32_t mask = (1u << digit_bits) - 1;

  const std::unique_ptr<Entry[]> spare(new Entry[size + kGroup]);
  Entry *from = entries, *to = spare.get();
  uint32_t places[1 << kMaxDigitBits];
  for (int shift = 0; shift < num_bits; shift += digit_bits) {
    std::fill_n(places, mask + 1, 0);
    Count(from, size, {shift, mask}, places);
    std::exclusive_scan(places, places + mask + 1, places, 0u);
    Deal(from, size, {shift, mask}, places, to);
    std::swap(from, to);
  }
  if (from != entries) std::copy_n(from, size, entries);
}

}  // namespace

SortedEntries SortEntries(xla::ffi::ThreadPool& pool, const Bags& bags) {
  const int id_bits = BitWidth(std::max(bags.num_rows, 1u) - 1);
  const int bucket_bits =
      std::min({id_bits, kMaxBucketBits, BitWidth(bags.num_ids() / kIdsPerBucket)});
  const int low_bits = id_bits - bucket_bits;
  const Digit bucket_of{low_bits, ~0u};
  const int64_t num_buckets = int64_t{1} << bucket_bits;
  const int64_t num_parts = CountTasks(pool, bags.num_ids(), kIdsPerTask);

  // First each part's count for each bucket, then where its next entry goes. The padding keeps
  // two threads off one cache line, and takes the count of ids that are out of range.
  const int64_t stride = num_buckets + 16;
  std::vector<uint32_t> places(num_parts * stride);
  ParallelFor(pool, num_parts, [&](int64_t part) {
    const int64_t begin = bags.num_samples * part / num_parts * bags.num_columns;
    const int64_t end = bags.num_samples * (part + 1) / num_parts * bags.num_columns;
    CountIds(bags.ids + begin, end - begin, bags.num_rows, low_bits, num_buckets,
             &places[part * stride]);
  });
  std::vector<uint32_t> starts(num_buckets + 1);
  uint32_t size = 0;
  for (int64_t bucket = 0; bucket < num_buckets; ++bucket) {
    for (int64_t part = 0; part < num_parts; ++part) {
      size += std::exchange(places[part * stride + bucket], size);
    }
    starts[bucket + 1] = size;
  }

  std::unique_ptr<Entry[]> entries(new Entry[size + kGroup]);
  ParallelFor(pool, num_parts, [&](int64_t part) {
    ForEachBlock(bags, part, num_parts, [&](const Entry* block, int block_size) {
      Deal(block, block_size, bucket_of, &places[part * stride], entries.get());
    });
  });
  const int64_t num_tasks = num_parts == 1 ? 1 : num_buckets;
  ParallelFor(pool, num_tasks, [&](int64_t task) {
    for (int64_t bucket = task; bucket < num_buckets; bucket += num_tasks) {
      SortBucket(entries.get() + starts[bucket], starts[bucket + 1] - starts[bucket], low_bits);
    }
  });
  return {std::move(entries), size};
}

}  // namespace recjax
