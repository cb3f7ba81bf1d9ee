#include <fcntl.h>

#include <algorithm>
#include <type_traits>
#include "absl/time/clock.h"
#include "lib/ext/archive/bucket.h"
#include "lib/util/files.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

absl::Status StatusOf(const absl::Status& status) { return status; }
absl::Status StatusOf(const auto& result) { return result.status(); }

// Calls `attempt`, which returns a Status or a StatusOr, until it is no longer Unavailable.
template <typename Attempt, typename Result = std::invoke_result_t<Attempt>>
Result Retry(const RetryPolicy& retry, Attempt attempt) {
  if (retry.cancellation.reached()) return absl::CancelledError("the request was given up");
  for (Retries retries(retry);;) {
    Result result = attempt();
    if (!absl::IsUnavailable(StatusOf(result)) || !retries.Pause()) return result;
  }
}

class FileBucket final : public Bucket {
 public:
  explicit FileBucket(std::string folder) : folder_(std::move(folder)) {}

  absl::StatusOr<Object> Get(const std::string& name, std::optional<Range> range,
                             const RetryPolicy& retry) override {
    return Retry(retry, [&] { return Read(name, range); });
  }

  absl::Status Put(const std::string& name, std::string_view bytes,
                   const std::optional<std::string>& replaces, const RetryPolicy& retry) override {
    return Retry(retry, [&] { return Write(name, bytes, replaces); });
  }

  absl::Status Delete(const std::string& name, const RetryPolicy& retry) override {
    return Retry(retry, [&] { return RemoveFile(folder_ + name); });
  }

  absl::StatusOr<std::vector<Listed>> List(const Names& names, const RetryPolicy& retry) override {
    QS_ASSIGN_OR_RETURN(const std::vector<FileInfo> files, Retry(retry, [&] {
                          return ListFiles(folder_, names.prefix, names.nested);
                        }));
    std::vector<Listed> all;
    for (const FileInfo& file : files) {
      if (file.name > names.after) all.push_back({file.name, file.modified, file.size});
    }
    return all;
  }

 private:
  absl::StatusOr<Object> Read(const std::string& name, std::optional<Range> range) const {
    constexpr Range kSmallObject{0, uint64_t{16} << 20};
    QS_ASSIGN_OR_RETURN(const File file, File::Open(folder_ + name, O_RDONLY));
    QS_ASSIGN_OR_RETURN(const FileInfo info, file.Info());
    const auto [offset, length] = range.value_or(kSmallObject);
    QS_ASSIGN_OR_RETURN(std::string bytes, file.Read(offset, length));
    std::string etag = range ? "" : std::to_string(Hash(bytes));
    const absl::Duration unchanged_for =
        std::max(absl::Now() - info.modified, absl::ZeroDuration());
    return Object{std::move(bytes), info.size, std::move(etag), unchanged_for, unchanged_for};
  }

  absl::Status Write(const std::string& name, std::string_view bytes,
                     const std::optional<std::string>& replaces) const {
    QS_RETURN_IF_ERROR(CreateFolder(folder_));
    if (!replaces) return ReplaceFile(folder_, name, bytes);

    // A file, since over NFS a folder's lock binds only its own host.
    QS_ASSIGN_OR_RETURN(const File lock, File::Open(folder_ + "+lock", O_RDWR | O_CREAT));
    QS_RETURN_IF_ERROR(lock.TryLock());
    const absl::StatusOr<Object> old = Read(name, std::nullopt);
    if (!absl::IsNotFound(old.status())) QS_RETURN_IF_ERROR(old.status());
    if (*replaces != (old.ok() ? old->etag : "")) return absl::AbortedError(name + " has changed");
    return ReplaceFile(folder_, name, bytes);
  }

  const std::string folder_;
};

}  // namespace

std::shared_ptr<Bucket> OpenFileBucket(std::string folder) {
  return std::make_shared<FileBucket>(std::move(folder));
}

}  // namespace qs::internal
