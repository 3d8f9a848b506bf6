// Finds keys in one vocabulary. The format and the reference are in data/fitted/vocabulary.py.
#include <algorithm>
#include <cstdint>

#include "export.h"

namespace recjax {
namespace {

constexpr int64_t kBlock = 64;  // Keys whose cache misses overlap.

uint64_t Mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

void Find(const uint64_t* hashes, const uint32_t* starts, int64_t size, int shift,
          const int64_t* keys, int64_t count, int64_t* ids) {
  const int64_t last = size - 1;  // The end mark. No search passes it, even in a damaged file.
  uint64_t wanted[kBlock];
  for (int64_t i = 0; i < count; ++i) {
    wanted[i] = Mix(keys[i]);
    __builtin_prefetch(starts + (wanted[i] >> shift));
  }
  for (int64_t i = 0; i < count; ++i) {
    ids[i] = std::min<int64_t>(starts[wanted[i] >> shift], last);
    __builtin_prefetch(hashes + ids[i]);
  }
  for (int64_t i = 0; i < count; ++i) {
    int64_t rank = ids[i];
    rank += (rank < last) & (hashes[rank] < wanted[i]);  // The common step, without a branch.
    while (rank < last && hashes[rank] < wanted[i]) ++rank;
    ids[i] = (rank + 1) * ((rank < last) & (hashes[rank] == wanted[i]));
  }
}

}  // namespace

// `keys` and `ids` are [num_lines, num_rows]. For each line, `tables` has its vocabulary's first
// hash, first start, size and shift.
RECJAX_EXPORT void recjax_find_ids(const uint64_t* hashes, const uint32_t* starts,
                                   const int64_t* tables, int64_t num_lines, int64_t num_rows,
                                   const int64_t* keys, int64_t* ids) {
  for (int64_t line = 0; line < num_lines; ++line, tables += 4) {
    for (int64_t row = 0; row < num_rows; row += kBlock) {
      const int64_t at = line * num_rows + row;
      Find(hashes + tables[0], starts + tables[1], tables[2], tables[3], keys + at,
           std::min(kBlock, num_rows - row), ids + at);
    }
  }
}

}  // namespace recjax
