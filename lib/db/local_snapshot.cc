#include "lib/db/local_snapshot.h"

#include <utility>

#include "lib/db/read_path.h"
#include "lib/db/scan.h"
#include "lib/util/inline_hash.h"
#include "lib/util/process.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// What both kinds of snapshot are made of.
struct Moment {
  static absl::StatusOr<Moment> Now(Core& core, const ReadOptions& options) {
    const absl::Duration fresh_at = core.freshness().fresh_at();
    QS_RETURN_IF_ERROR(CheckAge(core, options));
    QS_ASSIGN_OR_RETURN(std::shared_ptr<SharedView> view, SharedView::Current(core));
    return Moment{&core, std::move(view), fresh_at};
  }

  // Whether a read with these options may be made.
  absl::Status Check(const ReadOptions& options) const {
    if (core->closed()) return ClosedError();
    if (options.max_age != absl::InfiniteDuration()) {
      QS_RETURN_IF_ERROR(CheckMaxAge(*core, options, core->freshness().AgeSince(fresh_at)));
    }
    return view->pinned().Touch() ? absl::OkStatus() : view->pinned().Use().status();
  }

  absl::StatusOr<std::unique_ptr<ItemSource>> Scan(const ScanOptions& options) const {
    QS_RETURN_IF_ERROR(Check(options.read));
    return ScanView(std::shared_ptr<PinnedView>(view, &view->pinned()), options);
  }

  Core* core;  // Kept alive by the view.
  std::shared_ptr<SharedView> view;
  absl::Duration fresh_at;
};

class StoredSnapshot final : public SnapshotSource {
 public:
  explicit StoredSnapshot(Moment moment) : moment_(std::move(moment)) {}

  Index index() const override { return moment_.view->point().index; }

  absl::StatusOr<StoredItems> MultiGet(const std::vector<std::string>& keys,
                                       const ReadOptions& options) override {
    QS_RETURN_IF_ERROR(moment_.Check(options));
    return ReadMany(*moment_.core, keys, options, moment_.view.get());
  }

  absl::StatusOr<std::unique_ptr<ItemSource>> Scan(const ScanOptions& options) override {
    return moment_.Scan(options);
  }

 private:
  const Moment moment_;
};

class DecodedSnapshot final : public Snapshot {
 public:
  explicit DecodedSnapshot(Moment moment)
      : moment_(std::move(moment)), point_(moment_.view->point()) {}
  ~DecodedSnapshot() override { LeakIfAbandoned(moment_.view); }

  Index index() const override { return point_.index; }

  // The path to "absent" is kept short for the reason given in api/get.cc. Unlike the path there,
  // it may trust only a filter that was built by the snapshot's index, with no resync since. It
  // need not check whether the node has closed, because a closed node's filter excludes nothing.
  [[gnu::flatten]] Result Get(std::string_view key, const ReadOptions& options) override {
    if (options.max_age != absl::InfiniteDuration() || key.size() > kMaxInlineHashBytes ||
        !OwnsThreadSlot() || !moment_.view->pinned().Touch()) [[unlikely]] {
      return GetSlowPath(key, options);
    }
    Core& core = *moment_.core;
    const uint64_t hash = InlineHash(key);
    if (!core.cache().filter().Excludes(hash, point_.index) || !core.cache().StillIs(point_.era)) {
      return GetPastFilter(key, hash, options);
    }
    core.counters().IncrementOwn(Counter::kAbsentByFilter);
    return std::nullopt;
  }

  absl::StatusOr<Entries> MultiGet(const std::vector<std::string>& keys,
                                   const ReadOptions& options) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    return CountIfFails(*moment_.core, [&]() -> absl::StatusOr<Entries> {
      QS_RETURN_IF_ERROR(moment_.Check(options));
      return ReadManyDecoded(*moment_.core, keys, options, moment_.view.get());
    });
  }

  absl::StatusOr<std::unique_ptr<Scanner>> Scan(const ScanOptions& options) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    return CountIfFails(*moment_.core, [&] {
      return DecoderFor(*moment_.core).Wrap(moment_.Scan(options), options.read.timeout);
    });
  }

 private:
  [[gnu::noinline]] Result GetSlowPath(std::string_view key, const ReadOptions& options) {
    QS_RETURN_IF_ERROR(CheckProcess());
    QS_RETURN_IF_ERROR(CountIfFails(*moment_.core, [&] { return moment_.Check(options); }));
    return GetPastFilter(key, Hash(key), options);
  }

  [[gnu::noinline]] Result GetPastFilter(std::string_view key, uint64_t hash,
                                         const ReadOptions& options) {
    Core& core = *moment_.core;
    if (core.closed()) return CountReadError(core, ClosedError());
    if (core.value_source() != nullptr) core.value_source()->Prefetch(hash);
    std::string value;
    ValueId id;
    const Recalled recalled =
        Recall(core, point_, key, hash, Form::kDecoded, options.fill_cache, value, id);
    if (recalled == Recalled::kAbsent) return std::nullopt;
    if (recalled == Recalled::kUnknown) {
      return ReadColdDecoded(core, moment_.view.get(), key, hash, options);
    }
    NoteFound(core, key, hash, options);
    return Entry{std::move(value), id.index};
  }

  Moment moment_;
  const ReadPoint point_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<SnapshotSource>> OpenSnapshot(const std::shared_ptr<Core>& core,
                                                             const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(Moment moment, Moment::Now(*core, options));
  return std::make_unique<StoredSnapshot>(std::move(moment));
}

absl::StatusOr<std::unique_ptr<Snapshot>> OpenDecodedSnapshot(Core& core,
                                                              const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(Moment moment, Moment::Now(core, options));
  return std::make_unique<DecodedSnapshot>(std::move(moment));
}

}  // namespace qs::internal
