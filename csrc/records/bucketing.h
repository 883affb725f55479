// Batches of records of like size. The shuffled records of a window are cut into pools; each pool is sorted, cut
// into batches, and its batches shuffled. Sizes come from the index, so no record is read to place it.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace tf1train {

struct Bucketing {
  uint64_t batch_size = 0;
  uint64_t batches = 0;  // In a pool. 0 turns it off.
};

// The places [begin, end) of a window. The first `head` of them complete a batch that an earlier window began.
struct Pool {
  uint64_t begin = 0, end = 0, head = 0;
};

// The pool that holds `place`, in a window of `records` that starts at the position `start`.
Pool PoolAt(uint64_t place, uint64_t records, uint64_t start, Bucketing bucketing);

// The pool's records in the order in which they are read. A batch that spans two windows gets the smallest of both.
std::vector<uint64_t> Arrange(const std::vector<uint64_t>& records, const std::function<uint64_t(uint64_t)>& size_of,
                              uint64_t head, uint64_t batch_size, uint64_t key);

}  // namespace tf1train
