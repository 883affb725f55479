#include "records/bucketing.h"

#include <algorithm>

#include "records/shuffle.h"

namespace tf1train {

Pool PoolAt(uint64_t place, uint64_t records, uint64_t start, Bucketing bucketing) {
  const uint64_t batch = bucketing.batch_size, length = batch * bucketing.batches;
  const uint64_t head = std::min((batch - start % batch) % batch, records);
  // The last pool takes what is left over, which alone would sort badly.
  const uint64_t last = std::max<uint64_t>((records - head) / length, 1) - 1;
  const uint64_t pool = place < head ? 0 : std::min((place - head) / length, last);
  return {pool == 0 ? 0 : head + pool * length, pool == last ? records : head + (pool + 1) * length,
          pool == 0 ? head : 0};
}

std::vector<uint64_t> Arrange(const std::vector<uint64_t>& records, const std::function<uint64_t(uint64_t)>& size_of,
                              uint64_t head, uint64_t batch_size, uint64_t key) {
  std::vector<std::pair<uint64_t, uint64_t>> sorted;  // Sizes, and places in `records`.
  for (uint64_t place = 0; place < records.size(); ++place) sorted.emplace_back(size_of(records[place]), place);
  std::sort(sorted.begin(), sorted.end());

  const uint64_t batches = (records.size() - head) / batch_size, tail = (records.size() - head) % batch_size;
  std::vector<uint64_t> arranged;
  const auto take = [&](uint64_t first, uint64_t count) {
    for (uint64_t i = first; i < first + count; ++i) arranged.push_back(records[sorted[i].second]);
  };
  take(0, head);
  for (uint64_t i = 0; i < batches; ++i) take(head + tail + Permute(i, batches, key) * batch_size, batch_size);
  take(head, tail);
  return arranged;
}

}  // namespace tf1train
