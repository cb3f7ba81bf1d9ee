#include "lib/storage/sync_record.h"

#include <rocksdb/env.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "lib/storage/engine.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// The file is given this size at once, so that a full disk cannot keep it from being rewritten.
constexpr size_t kFileBytes = 4096;

std::string Encode(const SyncedState& state) {
  std::string body;
  PutFixed(body, state.reached_position.database);
  PutVarint(body, state.reached_position.generation);
  PutVarint(body, state.reached_position.index);
  PutFixed(body, state.reached_position.epoch);
  for (const auto& [name, prefix] : state.files) {
    PutBytes(body, name);
    PutVarint(body, prefix.bytes);
    PutFixed(body, prefix.hash);
  }
  std::string out;
  PutFixed(out, Hash(body));
  PutBytes(out, body);
  return out;
}

SyncedState Decode(std::string_view encoded) {
  ByteReader file(encoded);
  const auto hash = file.Fixed<uint64_t>();
  const std::string_view body = file.Bytes();
  if (!file.ok() || Hash(body) != hash) return {};
  ByteReader in(body);
  SyncedState state{{in.Fixed<uint64_t>(), in.Varint(), in.Varint(), in.Fixed<uint64_t>()}, {}};
  while (!in.empty()) {
    SyncedState::Prefix& prefix = state.files[std::string(in.Bytes())];
    prefix = {in.Varint(), in.Fixed<uint64_t>()};
  }
  return in.ok() ? state : SyncedState();
}

// Empty if the file is missing.
absl::StatusOr<std::string> ReadIfPresent(rocksdb::Env& env, const std::string& path) {
  std::string contents;
  const rocksdb::Status status = rocksdb::ReadFileToString(&env, path, &contents);
  if (!status.IsPathNotFound()) QS_RETURN_IF_ERROR(ToStatus(status));
  return contents;
}

absl::Status CheckPrefix(rocksdb::Env& env, const std::string& path,
                         const SyncedState::Prefix& prefix) {
  std::unique_ptr<rocksdb::SequentialFile> file;
  QS_RETURN_IF_ERROR(ToStatus(env.NewSequentialFile(path, &file, {})));
  StreamHash hash;
  std::string buffer(std::min<uint64_t>(prefix.bytes, 1 << 20), '\0');
  for (uint64_t done = 0; done < prefix.bytes;) {
    rocksdb::Slice piece;
    QS_RETURN_IF_ERROR(ToStatus(
        file->Read(std::min<uint64_t>(buffer.size(), prefix.bytes - done), &piece, buffer.data())));
    if (piece.empty()) {
      return absl::DataLossError(fmt::format("a file is damaged: {} has {} of the {} bytes synced",
                                             path, done, prefix.bytes));
    }
    hash.Add({piece.data(), piece.size()});
    done += piece.size();
  }
  if (hash.value() == prefix.hash) return absl::OkStatus();
  return absl::DataLossError(fmt::format("a file is damaged: {} is not as it was synced", path));
}

}  // namespace

absl::StatusOr<SyncedState> SyncedState::Load(rocksdb::Env& env, const std::string& dir) {
  QS_ASSIGN_OR_RETURN(const std::string record,
                      ReadIfPresent(env, dir + "/" + SyncRecord::kFileName));
  QS_ASSIGN_OR_RETURN(std::string current, ReadIfPresent(env, dir + "/CURRENT"));
  absl::StripTrailingAsciiWhitespace(&current);
  SyncedState state = Decode(record);
  // Each open starts a MANIFEST with a higher number. If CURRENT names a later one than any in the
  // record, the data was opened without updating the record, which is then out of date.
  const bool outdated = std::ranges::none_of(state.files, [&](const auto& file) {
    const std::string& name = file.first;
    return name.starts_with("MANIFEST-") &&
           std::pair(name.size(), name) >= std::pair(current.size(), current);
  });
  if (outdated) state.files.clear();
  return state;
}

absl::Status SyncedState::Check(rocksdb::Env& env, const std::string& dir) const {
  for (const auto& [name, prefix] : files) {
    QS_RETURN_IF_ERROR(CheckPrefix(env, fmt::format("{}/{}", dir, name), prefix));
  }
  return absl::OkStatus();
}

SyncRecord::SyncRecord(std::string dir, std::unique_ptr<rocksdb::RandomRWFile> file,
                       SyncedState state)
    : dir_(std::move(dir)), file_(std::move(file)), state_(std::move(state)) {}

SyncRecord::~SyncRecord() { SyncIfChanged().IgnoreError(); }

absl::StatusOr<std::unique_ptr<SyncRecord>> SyncRecord::Open(rocksdb::Env& env,
                                                             const std::string& dir,
                                                             SyncedState state) {
  const std::string path = dir + "/" + kFileName;
  if (env.FileExists(path).IsNotFound()) {
    std::string contents = Encode(state);
    contents.resize(std::max(contents.size(), kFileBytes));
    QS_RETURN_IF_ERROR(
        ToStatus(rocksdb::WriteStringToFile(&env, contents, path, /*should_sync=*/true)));
  }
  std::unique_ptr<rocksdb::RandomRWFile> file;
  QS_RETURN_IF_ERROR(ToStatus(env.NewRandomRWFile(path, &file, {})));
  return std::unique_ptr<SyncRecord>(new SyncRecord(dir, std::move(file), std::move(state)));
}

bool SyncRecord::Covers(const std::string& path) const {
  return std::filesystem::path(path).parent_path() == dir_;
}

absl::Status SyncRecord::Write() {
  changed_ = true;
  return ToStatus(file_->Write(0, Encode(state_)));
}

absl::Status SyncRecord::NoteSynced(const std::string& name, SyncedState::Prefix prefix) {
  MutexLock lock(mu_);
  SyncedState::Prefix& noted = state_.files[name];
  if (prefix.bytes < noted.bytes) return absl::OkStatus();  // A later sync has overtaken this one.
  noted = prefix;
  return Write();
}

absl::Status SyncRecord::Forget(const std::string& name) {
  decltype(state_.files)::node_type file;
  {
    MutexLock lock(mu_);
    file = state_.files.extract(name);
    if (file.empty()) return absl::OkStatus();
  }
  absl::Status status = Rewrite();
  if (status.ok()) return status;
  MutexLock lock(mu_);
  state_.files.insert(std::move(file));  // So that the next try does not take it for forgotten.
  return status;
}

absl::Status SyncRecord::SetReachedPosition(const ReachedPosition& reached_position) {
  MutexLock lock(mu_);
  return std::exchange(state_.reached_position, reached_position) == reached_position
             ? absl::OkStatus()
             : Write();
}

absl::Status SyncRecord::SyncIfChanged() {
  {
    MutexLock lock(mu_);
    if (!std::exchange(changed_, false)) return absl::OkStatus();
  }
  return ToStatus(file_->Sync());
}

absl::Status SyncRecord::Rewrite() {
  {
    MutexLock lock(mu_);
    QS_RETURN_IF_ERROR(Write());
  }
  return ToStatus(file_->Sync());
}

SyncedState SyncRecord::state() const {
  MutexLock lock(mu_);
  return state_;
}

}  // namespace qs::internal
