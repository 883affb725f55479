// The read order: which record stands at each position of an endless run of epochs.
//
// Each epoch cuts the shuffled shards into windows and shuffles the records within each. Most data is one window,
// and so a true shuffle. Large compressed or remote data, or thousands of large shards, make several, so that only one
// need be opened before the first batch. The order depends on the files and the seed, never on which indexes exist.
#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "records/bucketing.h"
#include "records/downloads.h"
#include "records/shard.h"

namespace tf1train {

struct StreamOptions {
  std::vector<std::string> paths;
  std::string cache_dir;
  uint64_t seed = 0;
  bool shuffle = true;
  bool past_damage = false;
  int threads = 1;
  uint64_t window_bytes = 0;  // 0: chosen from the files.
  Splitter splitter;
  Bucketing bucketing;
  std::shared_ptr<Downloads> downloads;  // Null where all files are local.
};

// Open shards whose records are shuffled together.
struct Window {
  std::vector<int> files;  // Ascending positions in StreamOptions::paths.
  std::vector<std::unique_ptr<Shard>> shards;
  std::vector<uint64_t> ends;  // Running totals of the shards' records.
};

struct RecordRef {
  std::shared_ptr<const Window> window;
  int slot;  // In the window.
  uint64_t record;
  uint64_t position;

  const Shard& shard() const { return *window->shards[slot]; }
  uint64_t bytes() const { return shard().layout().Span(record); }
};

// Safe from any thread.
class RecordStream {
 public:
  explicit RecordStream(StreamOptions options);
  ~RecordStream();

  // The records at `count` positions. With `one_epoch`, or with no records at all, it may return fewer.
  std::vector<RecordRef> Locate(uint64_t position, uint64_t count, bool one_epoch);
  // Another record of the same window, to take the place of a bad one.
  RecordRef StandIn(const RecordRef& bad, int attempt) const;
  // The verified payload, which lies in `buffer`. Throws BadRecord.
  std::string_view Read(const RecordRef& ref, std::string& buffer);

  // Records in an epoch. This opens every shard that has no index.
  uint64_t Size();
  // The same for local data. For remote data, from the first window and the files' sizes.
  uint64_t EstimatedSize();
  // The records in each file, or -1 where that is not known. With these, a resumed job passes over windows unread.
  std::vector<int64_t> Counts() const;
  void NoteCount(int file, uint64_t records);

  // These never block, so that they can tell why something else does.
  std::vector<std::string> FilesInUse() const;
  uint64_t shards_opened() const { return shards_opened_; }
  uint64_t records_counted() const { return records_counted_; }

 private:
  using Group = std::vector<int>;
  struct FileState {
    std::atomic<int> users = 0;
    std::atomic<int64_t> records = -1;
  };
  struct Plan {
    uint64_t epoch = 0;
    std::vector<Group> groups;
    Group following;             // The next epoch's first.
    std::vector<uint64_t> ends;  // Running totals, as far as they are known.
  };

  struct Arranged {
    uint64_t position = 0;  // Of the first.
    std::vector<uint64_t> ranks;
  };

  bool IsRemote(int file) const { return options_.downloads && options_.downloads->size(file) >= 0; }
  uint64_t FileBytes(int file) const;
  size_t WindowsPerEpoch() const;
  std::vector<Group> GroupsOf(uint64_t epoch) const;
  uint64_t RankAt(uint64_t place, uint64_t position, const std::shared_ptr<const Window>& window, uint64_t key);
  void PlanEpoch(uint64_t epoch);
  size_t GroupAt(uint64_t rank);
  uint64_t CountRecords(const Group& group);
  std::shared_future<std::shared_ptr<const Window>> Request(const Group& group);
  std::shared_ptr<const Window> Open(const Group& group);

  const StreamOptions options_;
  std::vector<FileState> files_;
  std::atomic<uint64_t> shards_opened_ = 0, records_counted_ = 0;
  std::mutex mutex_;
  size_t windows_per_epoch_ = 0;
  std::optional<uint64_t> size_;
  Plan plan_;
  Arranged pool_;  // The one that was last read from.
  // Last, so that its destructor waits for background opening while the rest is still there.
  std::deque<std::pair<Group, std::shared_future<std::shared_ptr<const Window>>>> recent_;
};

}  // namespace tf1train
