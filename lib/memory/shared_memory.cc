#include "lib/memory/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <utility>

#include "lib/memory/mapping.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr int kAccess = PROT_READ | PROT_WRITE;

absl::Status Failure(const char* action) {
  return absl::ResourceExhaustedError(
      fmt::format("cannot {} memory for attached readers: {}", action, LastError()));
}

// Filters come in powers of two, a few of each, so this serves one that takes a sixteenth of the
// machine's memory or so. It is only addresses until it is used.
size_t FilterRoomBytes() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize() / 2;
}

}  // namespace

absl::StatusOr<Descriptor> NewMemoryFile(const char* name, size_t bytes) {
  Descriptor file(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.is_open() || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    return Failure("create");
  }
  return file;
}

absl::Status SealMemoryFile(const Descriptor& file, bool against_writes) {
  const int seals =
      F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | (against_writes ? F_SEAL_FUTURE_WRITE : 0);
  return fcntl(file.get(), F_ADD_SEALS, seals) == 0 ? absl::OkStatus() : Failure("seal");
}

absl::StatusOr<std::shared_ptr<SharedMemory>> SharedMemory::Create(size_t table_bytes) {
  const size_t bytes = RoundUp(table_bytes + FilterRoomBytes(), kHugePageBytes) + kHugePageBytes;
  QS_ASSIGN_OR_RETURN(Descriptor file, NewMemoryFile("qs-tables", bytes));
  char* const reserved = MapAlignedZeros(kHugePageBytes + bytes, PROT_NONE);
  if (reserved == nullptr) return Failure("map");
  char* const start = reserved + kHugePageBytes;
  std::shared_ptr<SharedMemory> memory(new SharedMemory(start, bytes));
  if (MapZeros(start - getpagesize(), getpagesize(), kAccess) == nullptr ||
      !MapFileOver(start, bytes, kAccess, file.get())) {
    return Failure("map");
  }
  madvise(start, bytes, MADV_DONTFORK);  // A forked worker must not be able to write it.
  QS_RETURN_IF_ERROR(SealMemoryFile(file, /*against_writes=*/true));
  new (start) SharedHeader;
  MutexLock lock(memory->mu_);
  memory->file_ = std::move(file);
  return memory;
}

SharedMemory::~SharedMemory() { munmap(start_ - kHugePageBytes, kHugePageBytes + bytes_); }

absl::StatusOr<AtomicWords> SharedMemory::Allocate(size_t count) {
  const size_t bytes = count * sizeof(AtomicWords::Word);
  const size_t alignment = bytes >= kHugePageBytes ? kHugePageBytes : getpagesize();
  MutexLock lock(mu_);
  const size_t offset = RoundUp(allocated_, alignment);
  if (offset + RoundUp(bytes, alignment) > bytes_) {
    return absl::ResourceExhaustedError(
        fmt::format("the memory for attached readers has no room for {} more bytes", bytes));
  }
  allocated_ = offset + RoundUp(bytes, alignment);
  return AtomicWords::Borrow(start_ + offset, count);
}

Descriptor SharedMemory::DuplicateFile() {
  MutexLock lock(mu_);
  return Descriptor(file_.is_open() ? fcntl(file_.get(), F_DUPFD_CLOEXEC, 0) : -1);
}

void SharedMemory::Withdraw() {
  MutexLock lock(mu_);
  header().owner = 0;
  MapZeros(start_, bytes_, kAccess);
  file_ = Descriptor();
}

}  // namespace qs::internal
