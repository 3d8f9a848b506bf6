// A map from int64 keys to int32 slots; recjax/embeddings/key_map.py states the contract.
//
// Keys lie in an array by slot. An index with linear probing holds 32 bits of each key's hash and
// its slot, so a probe reads no other key, and erasing shifts cells back instead of leaving marks.
// A slot costs 8 bytes for its key, 8 / 0.7 for the index and a bit that says it is in use. The
// map grows by half when all slots are taken, so a key costs from 19.6 to 29.4 bytes.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include "export.h"
#include "pages.h"

namespace recjax {
namespace {

constexpr int64_t kMinSlots = 64;
constexpr int64_t kMaxSlots = INT32_MAX;
constexpr int64_t kBlock = 64;  // Keys whose cache misses overlap.
constexpr int kWindow = 4;      // Cells that a guess looks at.
constexpr int kReach = 12;      // Cells that are fetched for a probe, once the guess has failed.
constexpr int64_t kStretch = 1 << 17;  // Cells that growing moves at a time.

struct Free {
  void operator()(void* data) const { std::free(data); }
};
template <typename T>
using Array = std::unique_ptr<T[], Free>;

// A large array takes memory only as it is written.
template <typename T>
Array<T> Zeros(int64_t size) {
  Array<T> array(static_cast<T*>(std::calloc(size, sizeof(T))));
  if (!array) throw std::bad_alloc();
  AdviseHugePages(array.get(), size * sizeof(T));
  return array;
}

// Two rounds of multiplying and folding, so that keys in any arithmetic pattern spread evenly.
uint32_t Hash(int64_t key) {
  uint64_t bits = key;
  bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
  return (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

}  // namespace

class KeyMap {
 public:
  explicit KeyMap(int64_t num_slots) { Grow(std::max(num_slots, kMinSlots)); }

  int64_t size() const { return size_; }

  int64_t bytes() const { return 8 * (num_slots_ + num_cells_ + CountWords(num_slots_)); }

  void Find(const int64_t* keys, int64_t count, int32_t* slots) const {
    ForEachMiss(keys, count, slots, [&](int64_t i, uint32_t hash) {
      slots[i] = cells_[Probe(keys[i], hash)].slot();
    });
  }

  // Returns the number of new keys, and writes where each first occurs. If memory or the slots
  // run out, it takes them out again and returns -1.
  int64_t Insert(const int64_t* keys, int64_t count, int32_t* slots, int64_t* new_positions) {
    int64_t num_new = 0;
    try {
      ForEachMiss(keys, count, slots, [&](int64_t i, uint32_t hash) {
        int64_t cell = Probe(keys[i], hash);
        if (cells_[cell].empty()) {
          if (size_ == num_slots_) {
            if (num_slots_ == kMaxSlots) throw std::bad_alloc();
            Grow(std::min(num_slots_ + num_slots_ / 2, kMaxSlots));
            cell = Probe(keys[i], hash);
          }
          Occupy(cell, keys[i], hash, LowestFreeSlot());
          new_positions[num_new++] = i;
        }
        slots[i] = cells_[cell].slot();
      });
    } catch (const std::bad_alloc&) {
      while (num_new) Erase(&keys[new_positions[--num_new]], 1, slots);
      return -1;
    }
    return num_new;
  }

  void Erase(const int64_t* keys, int64_t count, int32_t* slots) {
    ForEachKey(keys, count, [&](int64_t i, uint32_t hash) {
      const int64_t cell = Probe(keys[i], hash);
      slots[i] = cells_[cell].slot();
      if (slots[i] >= 0) Vacate(cell);
    });
  }

  // Returns the position of the first slot that is not in use, or -1.
  int64_t KeysAt(const int32_t* slots, int64_t count, int64_t* keys) const {
    for (int64_t i = 0; i < count; ++i) {
      if (slots[i] < 0 || slots[i] >= num_slots_ || !InUse(slots[i])) return i;
      keys[i] = keys_[slots[i]];
    }
    return -1;
  }

  void Dump(int64_t* keys, int32_t* slots) const {
    for (int64_t slot = 0; slot < num_slots_; ++slot) {
      if (InUse(slot)) *keys++ = keys_[slot], *slots++ = slot;
    }
  }

 private:
  struct Cell {
    uint32_t hash, slot_plus_one;
    bool empty() const { return slot_plus_one == 0; }
    int32_t slot() const { return static_cast<int32_t>(slot_plus_one) - 1; }
  };

  static int64_t CountWords(int64_t num_slots) { return (num_slots + 63) / 64; }
  bool InUse(int64_t slot) const { return in_use_[slot / 64] >> slot % 64 & 1; }
  int64_t Home(uint32_t hash) const { return hash * static_cast<uint64_t>(num_cells_) >> 32; }
  int64_t Next(int64_t cell) const { return cell + 1 == num_cells_ ? 0 : cell + 1; }

  // Hashes a block of keys, and starts to fetch what a probe will read. Each guess, made without a
  // branch, is the key's likely slot, or else slot 0.
  void Guess(const int64_t* keys, int64_t size, uint32_t* hashes, int32_t* guesses) const {
    for (int64_t i = 0; i < size; ++i) hashes[i] = Hash(keys[i]);
    for (int64_t i = 0; i < size; ++i) {
      __builtin_prefetch(&cells_[Home(hashes[i])]);
      __builtin_prefetch(&cells_[Home(hashes[i]) + kWindow - 1]);
    }
    for (int64_t i = 0; i < size; ++i) {
      const Cell* window = &cells_[Home(hashes[i])];
      uint32_t found = 1;
      for (int k = 0; k < kWindow; ++k) {
        found = std::max(found, window[k].slot_plus_one * (window[k].hash == hashes[i]));
      }
      guesses[i] = found - 1;
      __builtin_prefetch(&keys_[found - 1]);
    }
  }

  // Calls `visit(position, hash)` for each key, in order.
  template <typename Visit>
  void ForEachKey(const int64_t* keys, int64_t count, Visit visit) const {
    uint32_t hashes[kBlock];
    int32_t guesses[kBlock];
    for (int64_t start = 0; start < count; start += kBlock) {
      const int64_t size = std::min(kBlock, count - start);
      Guess(keys + start, size, hashes, guesses);
      for (int64_t i = 0; i < size; ++i) visit(start + i, hashes[i]);
    }
  }

  // Writes the slots that are guessed right, and visits only the other keys, which come too
  // irregularly to branch on. `visit` may add keys, but not erase any.
  template <typename Visit>
  void ForEachMiss(const int64_t* keys, int64_t count, int32_t* slots, Visit visit) const {
    uint32_t hashes[kBlock], misses[kBlock];
    for (int64_t start = 0; start < count; start += kBlock) {
      const int64_t size = std::min(kBlock, count - start);
      Guess(keys + start, size, hashes, slots + start);
      const bool has_zero = InUse(0);  // Any other guess came from a live cell.
      int64_t num_misses = 0;
      for (int64_t i = 0; i < size; ++i) {
        const int32_t guess = slots[start + i];
        misses[num_misses] = i;
        num_misses += !((keys_[guess] == keys[start + i]) & (has_zero | (guess > 0)));
      }
      for (int64_t m = 0; m < num_misses; ++m) {
        __builtin_prefetch(&cells_[Home(hashes[misses[m]]) + kReach - 1]);
      }
      for (int64_t m = 0; m < num_misses; ++m) visit(start + misses[m], hashes[misses[m]]);
    }
  }

  // Returns the key's cell, or the empty one where it belongs.
  int64_t Probe(int64_t key, uint32_t hash) const {
    for (int64_t cell = Home(hash);; cell = Next(cell)) {
      const Cell found = cells_[cell];
      if (found.empty() || (found.hash == hash && keys_[found.slot()] == key)) return cell;
    }
  }

  int64_t LowestFreeSlot() {
    while (~in_use_[first_open_word_] == 0) ++first_open_word_;
    return first_open_word_ * 64 + __builtin_ctzll(~in_use_[first_open_word_]);
  }

  void Occupy(int64_t cell, int64_t key, uint32_t hash, int64_t slot) {
    cells_[cell] = {hash, static_cast<uint32_t>(slot + 1)};
    keys_[slot] = key;
    in_use_[slot / 64] |= uint64_t{1} << slot % 64;
    ++size_;
  }

  void Vacate(int64_t hole) {
    const int64_t slot = cells_[hole].slot();
    in_use_[slot / 64] &= ~(uint64_t{1} << slot % 64);
    first_open_word_ = std::min(first_open_word_, slot / 64);
    --size_;
    const auto distance = [&](int64_t from, int64_t to) {
      return to >= from ? to - from : to - from + num_cells_;
    };
    for (int64_t cell = Next(hole); !cells_[cell].empty(); cell = Next(cell)) {
      if (distance(Home(cells_[cell].hash), cell) >= distance(hole, cell)) {
        cells_[std::exchange(hole, cell)] = cells_[cell];
      }
    }
    cells_[hole] = {};
  }

  // Cells lie in about the order of their hashes, so one pass reads the old index and writes the
  // new one. What it has read is given back as it goes: growing takes no more memory than its result.
  void Grow(int64_t num_slots) {
    const int64_t num_cells = num_slots * 10 / 7;
    auto cells = Zeros<Cell>(num_cells + kReach);
    auto keys = Zeros<int64_t>(num_slots);
    auto in_use = Zeros<uint64_t>(CountWords(num_slots));
    std::copy_n(keys_.get(), num_slots_, keys.get());
    std::copy_n(in_use_.get(), CountWords(num_slots_), in_use.get());
    keys_ = std::move(keys);
    in_use_ = std::move(in_use);
    num_slots_ = num_slots;
    const Array<Cell> old = std::exchange(cells_, std::move(cells));
    const int64_t num_old = std::exchange(num_cells_, num_cells);
    for (int64_t start = 0; start < num_old; start += kStretch) {
      Cell *first = &old[start], *last = first;
      const int64_t size = std::min(kStretch, num_old - start);
      for (int64_t i = 0; i < size; ++i) last += !(*last = first[i]).empty();
      for (const Cell* moving = first; moving < last; ++moving) {
        int64_t cell = Home(moving->hash);
        while (!cells_[cell].empty()) cell = Next(cell);
        cells_[cell] = *moving;
      }
      DiscardPages(old.get(), (start + size) * sizeof(Cell));
    }
  }

  Array<Cell> cells_;
  Array<int64_t> keys_;
  Array<uint64_t> in_use_;
  int64_t num_cells_ = 0, num_slots_ = 0, size_ = 0;
  int64_t first_open_word_ = 0;  // No word of `in_use_` before it has a free slot.
};

RECJAX_EXPORT KeyMap* recjax_key_map_create(int64_t num_slots) {
  try {
    return new KeyMap(num_slots);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

RECJAX_EXPORT void recjax_key_map_destroy(KeyMap* map) { delete map; }

RECJAX_EXPORT int64_t recjax_key_map_size(const KeyMap* map) { return map->size(); }

RECJAX_EXPORT int64_t recjax_key_map_bytes(const KeyMap* map) { return map->bytes(); }

RECJAX_EXPORT void recjax_key_map_find(const KeyMap* map, const int64_t* keys, int64_t count,
                                       int32_t* slots) {
  map->Find(keys, count, slots);
}

RECJAX_EXPORT int64_t recjax_key_map_insert(KeyMap* map, const int64_t* keys, int64_t count,
                                            int32_t* slots, int64_t* new_positions) {
  return map->Insert(keys, count, slots, new_positions);
}

RECJAX_EXPORT void recjax_key_map_erase(KeyMap* map, const int64_t* keys, int64_t count,
                                        int32_t* slots) {
  map->Erase(keys, count, slots);
}

RECJAX_EXPORT int64_t recjax_key_map_keys_at(const KeyMap* map, const int32_t* slots,
                                             int64_t count, int64_t* keys) {
  return map->KeysAt(slots, count, keys);
}

RECJAX_EXPORT void recjax_key_map_dump(const KeyMap* map, int64_t* keys, int32_t* slots) {
  map->Dump(keys, slots);
}

}  // namespace recjax
