#include "lib/replication/snapshot.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "lib/storage/verify.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

// The last commit from `from` on that `alike` accepts. It bisects, since there may be millions. A
// clock that was set back makes the result inexact, which costs a proxy only misses.
absl::StatusOr<CommitTime> LastAlike(const View& view, CommitTime from,
                                     absl::FunctionRef<bool(const CommitTime&)> alike) {
  for (Index last = view.head.index; from.index < last;) {
    const Index middle = std::midpoint(from.index, last);
    QS_ASSIGN_OR_RETURN(const std::optional<CommitTime> commit,
                        view.database->CommitTimeAfter(middle));
    if (commit && commit->index <= last && alike(*commit)) {
      from = *commit;
    } else {
      last = middle;
    }
  }
  return from;
}

// Tells the follower how old the recent entries are, without asking the two clocks to agree.
// Commits of nearly the same age share a span, which leaves a few hundred at most.
absl::Status DescribeAges(const View& view, absl::Time now, absl::Duration window,
                          v1::SnapshotBegin& begin) {
  constexpr int kMostSpans = 1024;
  const auto age = [now](const CommitTime& commit) { return absl::AbsDuration(now - commit.time); };
  for (Index after = 0;;) {
    QS_ASSIGN_OR_RETURN(const std::optional<CommitTime> first,
                        view.database->CommitTimeAfter(after));
    if (!first || first->index > view.head.index) return absl::OkStatus();
    const bool too_old = begin.spans().empty() && first->OlderThan(window, now);
    QS_ASSIGN_OR_RETURN(const CommitTime last,
                        LastAlike(view, *first, [&](const CommitTime& commit) {
                          if (too_old) return commit.OlderThan(window, now);
                          return age(commit) + absl::Milliseconds(10) >= age(*first) * 15 / 16 ||
                                 begin.spans_size() == kMostSpans;
                        }));
    after = last.index;
    if (too_old) continue;
    v1::SnapshotBegin::Span& span = *begin.add_spans();
    span.set_after(first->after);
    span.set_index(last.index);
    span.set_age_micros(absl::ToInt64Microseconds(age(last)));
  }
}

Index WindowStart(const v1::SnapshotBegin& begin) {
  return begin.spans().empty() ? begin.index() : std::min(begin.spans(0).after(), begin.index());
}

}  // namespace

const Layout& FollowerLayout(const v1::FollowRequest& request) {
  return request.has_window_micros() ? Layout::Separated() : Layout::Full();
}

SnapshotReader::SnapshotReader(View view)
    : view_(std::move(view)),
      it_(view_.database->engine().NewIterator(Column::kData, view_.snapshot, /*bulk=*/true)) {
  it_.Seek("");
}

absl::StatusOr<std::unique_ptr<SnapshotReader>> SnapshotReader::Open(
    View view, absl::Time now, const v1::FollowRequest& request, v1::SnapshotBegin& begin) {
  begin.set_index(view.head.index);
  begin.set_hash(view.head.hash);
  begin.set_keys(view.head.keys);
  const bool for_proxy = FollowerLayout(request).separated();
  QS_RETURN_IF_ERROR(DescribeAges(
      view, now, for_proxy ? absl::Microseconds(request.window_micros()) : absl::InfiniteDuration(),
      begin));
  std::unique_ptr<SnapshotReader> reader(new SnapshotReader(std::move(view)));
  if (for_proxy) {
    reader->values_after_ = WindowStart(begin);
    reader->value_bytes_left_ = request.window_bytes();
  }
  return reader;
}

absl::StatusOr<std::string_view> SnapshotReader::Next(size_t bytes) {
  // Bounds the reading too, so that skipping large values does not look like silence.
  const size_t most_read = 16 * bytes;
  records_.clear();
  for (size_t read = 0; it_.valid() && records_.size() < bytes && read < most_read; it_.Next()) {
    QS_ASSIGN_OR_RETURN(Record record, Record::Decode(it_.value()));
    read += it_.value().size();
    if (record.id.index > values_after_ && it_.value().size() <= value_bytes_left_) {
      value_bytes_left_ -= it_.value().size();
    } else {
      record.bytes.reset();
    }
    AppendMutation(records_, {it_.key(), record});
    ++keys_;
    digest_ += DigestTerm(it_.key(), record);
  }
  QS_RETURN_IF_ERROR(it_.status());
  if (records_.empty()) QS_RETURN_IF_ERROR(CheckKeyCount(view_, keys_));
  return records_;
}

SnapshotLoader::SnapshotLoader(Core& core, std::shared_ptr<Database> old,
                               std::shared_ptr<Database> database)
    : core_(core),
      old_(std::move(old)),
      database_(std::move(database)),
      sink_(database_->layout().NewSnapshotSink(
          *database_, *old_,
          [&core](std::string_view key, uint64_t bytes, uint64_t used_bytes) {
            return core.value_source()->Admit(key, bytes, used_bytes);
          })),
      commit_times_(database_->engine()) {}

absl::StatusOr<std::unique_ptr<SnapshotLoader>> SnapshotLoader::Start(
    Core& core, const Lineage& lineage, const v1::SnapshotBegin& begin) {
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> old, core.db().Current());
  const Head ours = old->head();
  QS_RETURN_IF_ERROR(core.db().CheckNotBehind(lineage, begin.index()));
  if (old->lineage()->generation() == lineage.generation() && begin.index() == ours.index &&
      begin.hash() != ours.hash) {
    return absl::FailedPreconditionError(
        fmt::format("forked history: the upstream has another hash at index {}", ours.index));
  }
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core.db().NewDatabase());
  QS_RETURN_IF_ERROR(database->SetLineage(lineage));

  std::unique_ptr<SnapshotLoader> loader(new SnapshotLoader(core, std::move(old), database));
  QS_ASSIGN_OR_RETURN(loader->filter_, core.cache().NewFilter(begin.keys()));
  loader->head_ = {begin.index(), begin.hash(), begin.keys(), 0, ours.ready};
  loader->watermarks_ = {database->layout().separated() ? WindowStart(begin) : begin.index(),
                         begin.index()};
  const absl::Time now = core.runtime().Wall();
  for (const v1::SnapshotBegin::Span& span : begin.spans()) {
    if (span.index() > begin.index()) return absl::DataLossError("damaged snapshot header");
    const CommitTime commit{span.index(), span.after(),
                            now - absl::Microseconds(span.age_micros())};
    loader->commit_times_.Put(Column::kMeta, CommitTime::Key(commit.index), commit.Encode());
  }
  return loader;
}

absl::Status SnapshotLoader::Add(std::string_view records) {
  QS_ASSIGN_OR_RETURN(const std::vector<Mutation> mutations, DecodeMutations(records));
  if (mutations.empty() || mutations.front().key <= last_key_) {
    return absl::DataLossError("the snapshot's keys are out of order");
  }
  last_key_ = mutations.back().key;
  std::vector<uint64_t> hashes;
  hashes.reserve(mutations.size());
  for (const auto& [key, record] : mutations) {
    if (!record || record->id.index > head_.index ||
        !(record->bytes ? record->id.Matches(*record->bytes) : database_->layout().separated())) {
      return absl::DataLossError(fmt::format("the snapshot's record of {} is damaged", Quote(key)));
    }
    QS_RETURN_IF_ERROR(sink_->Add(key, *record));
    hashes.push_back(Hash(key));
    ++keys_;
    digest_ += DigestTerm(key, *record);
  }
  filter_->AddAll(hashes);
  return absl::OkStatus();
}

absl::Status SnapshotLoader::Finish(uint64_t digest) {
  if (keys_ != head_.keys || digest_ != digest) {
    return absl::DataLossError(fmt::format(
        "the snapshot does not match its count and digest: {} of {} keys", keys_, head_.keys));
  }
  QS_RETURN_IF_ERROR(sink_->Finish());
  QS_RETURN_IF_ERROR(database_->Write(commit_times_, head_));
  QS_RETURN_IF_ERROR(database_->RaiseWatermarks(watermarks_));
  return core_.db().Replace(database_, std::move(filter_));
}

}  // namespace qs::internal
