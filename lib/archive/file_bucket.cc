#include <fcntl.h>

#include "absl/time/clock.h"
#include "lib/archive/bucket.h"
#include "lib/archive/files.h"
#include "lib/base/hash.h"
#include "lib/base/status.h"

namespace qs::internal {
namespace {

class FileBucket final : public Bucket {
 public:
  explicit FileBucket(std::string folder) : folder_(std::move(folder)) {}

  absl::StatusOr<Object> Get(const std::string& name, std::optional<Range> range,
                             const Patience& patience) override {
    constexpr Range kSmallObject{0, uint64_t{16} << 20};
    QS_RETURN_IF_ERROR(CheckHalt(patience));
    QS_ASSIGN_OR_RETURN(const File file, File::Open(folder_ + name, O_RDONLY));
    QS_ASSIGN_OR_RETURN(const FileInfo info, file.Info());
    const auto [offset, length] = range.value_or(kSmallObject);
    QS_ASSIGN_OR_RETURN(std::string bytes, file.Read(offset, length));
    std::string etag = range ? "" : std::to_string(Hash(bytes));
    return Object{std::move(bytes), info.size, std::move(etag),
                  std::max(absl::Now() - info.modified, absl::ZeroDuration())};
  }

  absl::Status Put(const std::string& name, std::string_view bytes,
                   const std::optional<std::string>& replaces, const Patience& patience) override {
    QS_RETURN_IF_ERROR(CheckHalt(patience));
    QS_RETURN_IF_ERROR(CreateFolder(folder_));
    if (!replaces) return ReplaceFile(folder_, name, bytes);

    // A file, since over NFS a folder's lock binds only its own host.
    QS_ASSIGN_OR_RETURN(const File lock, File::Open(folder_ + "+lock", O_RDWR | O_CREAT));
    QS_RETURN_IF_ERROR(lock.TryLock());
    const absl::StatusOr<Object> old = Get(name, std::nullopt, patience);
    if (!absl::IsNotFound(old.status())) QS_RETURN_IF_ERROR(old.status());
    if (*replaces != (old.ok() ? old->etag : "")) return absl::AbortedError(name + " has changed");
    return ReplaceFile(folder_, name, bytes);
  }

  absl::Status Delete(const std::string& name, const Patience& patience) override {
    QS_RETURN_IF_ERROR(CheckHalt(patience));
    return RemoveFile(folder_ + name);
  }

  absl::StatusOr<std::vector<Listed>> List(const std::string& prefix,
                                           const Patience& /*patience*/) override {
    QS_ASSIGN_OR_RETURN(const std::vector<FileInfo> files, ListFiles(folder_));
    std::vector<Listed> all;
    for (const FileInfo& file : files) {
      if (file.name.starts_with(prefix)) all.push_back({file.name, file.modified});
    }
    return all;
  }

 private:
  static absl::Status CheckHalt(const Patience& patience) {
    return patience.halt.reached() ? absl::CancelledError("the request was given up")
                                   : absl::OkStatus();
  }

  const std::string folder_;
};

}  // namespace

std::shared_ptr<Bucket> OpenFileBucket(std::string folder) {
  return std::make_shared<FileBucket>(std::move(folder));
}

}  // namespace qs::internal
