#include "qs/node.h"

#include <utility>

#include "lib/db/history.h"
#include "lib/db/local_snapshot.h"
#include "lib/db/read_path.h"
#include "lib/db/scan.h"
#include "lib/db/watch.h"
#include "lib/db/write_list.h"
#include "lib/storage/memory_pool.h"
#include "lib/util/hash.h"
#include "lib/util/process.h"
#include "lib/util/status.h"

namespace qs {

using internal::Abandoned;
using internal::CheckProcess;
using internal::Core;

MemoryBudget::MemoryBudget(size_t bytes) : pool_(std::make_shared<internal::MemoryPool>(bytes)) {}

Node::Node(std::shared_ptr<Core> core) : core_(std::move(core)) {}

Node::~Node() {
  Close();
  internal::LeakIfAbandoned(core_);
}

void Node::GetAsync(std::string_view key, const ReadOptions& options,
                    std::function<void(Result)> done) {
  if (std::optional<Result> answer = TryGet(key, options)) return done(*std::move(answer));
  internal::ReadColdAsync(*core_, key, internal::Hash(key), options, std::move(done));
}

StoredResult Node::GetStored(std::string_view key, const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] { return internal::Read(*core_, key, options); });
}

absl::StatusOr<Entries> Node::MultiGet(const std::vector<std::string>& keys,
                                       const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] { return internal::ReadManyDecoded(*core_, keys, options); });
}

absl::Status Node::MultiGetInto(std::span<const std::string_view> keys, Entries& out,
                                const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] { return internal::ReadManyInto(*core_, keys, options, out); });
}

absl::StatusOr<std::optional<Match>> Node::GetFirst(std::span<const std::string_view> keys,
                                                    std::string& value,
                                                    const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_,
                      [&] { return internal::ReadFirstInto(*core_, keys, options, value); });
}

absl::StatusOr<std::unique_ptr<Scanner>> Node::Scan(const ScanOptions& options) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] {
    return DecoderFor(*core_).Wrap(internal::OpenScan(core_, options), options.read.timeout);
  });
}

absl::StatusOr<std::unique_ptr<Snapshot>> Node::GetSnapshot(const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] { return internal::OpenDecodedSnapshot(*core_, options); });
}

absl::StatusOr<std::unique_ptr<Watcher>> Node::Watch(const WatchOptions& options) {
  QS_RETURN_IF_ERROR(CheckProcess());
  if (core_->closed()) return internal::ClosedError();
  return DecoderFor(*core_).Wrap(internal::OpenWatch(core_, options));
}

Index Node::index() const { return Abandoned() ? 0 : core_->index(); }

absl::Status Node::WaitFor(Index index, absl::Duration timeout) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return core_->WaitFor(index, internal::Deadline::After(timeout));
}

absl::StatusOr<NodeStats> Node::Stats() {
  QS_RETURN_IF_ERROR(CheckProcess());
  return core_->Stats();
}

Result Node::GetAt(std::string_view key, Index index) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] { return internal::ReadDecodedAt(*core_, key, index); });
}

absl::StatusOr<KeyHistory> Node::History(std::string_view key, size_t limit) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] { return internal::ReadHistory(*core_, key, limit); });
}

absl::Status Node::Diff(Index from, Index to, const std::function<void(Difference)>& visit) {
  QS_RETURN_IF_ERROR(CheckProcess());
  const auto pass_on = [&](Difference difference) {
    visit(std::move(difference));
    return absl::OkStatus();
  };
  return CountIfFails(*core_, [&] { return internal::Diff(*core_, from, to, pass_on); });
}

absl::StatusOr<WriteList> Node::ListWrites(const WriteQuery& query) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] { return internal::ListWrites(*core_, query); });
}

absl::StatusOr<Digest> Node::GetDigest(std::optional<Index> at) {
  QS_RETURN_IF_ERROR(CheckProcess());
  return CountIfFails(*core_, [&] { return internal::ComputeDigest(*core_, at); });
}

void Node::Close() {
  if (!Abandoned()) core_->Close();
}

Position Node::position() const {
  return Abandoned() ? Position{.role = core_->role()} : core_->position();
}

absl::Status Node::Compact() {
  QS_RETURN_IF_ERROR(CheckProcess());
  return core_->Work(internal::MaintenanceMode::kEverything);
}

}  // namespace qs
