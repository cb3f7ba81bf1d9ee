#include "lib/db/spare_buffers.h"

#include <cstddef>
#include <utility>
#include <vector>

namespace qs::internal {
namespace {

constexpr size_t kMostBytes = size_t{1} << 20;

constinit thread_local bool destroyed = false;  // A later thread-exit destructor may still read.

struct Spares {
  ~Spares() { destroyed = true; }

  std::vector<std::string> buffers;
  size_t bytes = 0;
};

Spares* SparesOfThread() {
  if (destroyed) return nullptr;
  thread_local Spares spares;
  return &spares;
}

}  // namespace

void KeepSpareBuffer(std::string&& buffer) {
  if (buffer.capacity() <= std::string().capacity()) return;
  Spares* const spares = SparesOfThread();
  if (spares == nullptr || spares->bytes + buffer.capacity() > kMostBytes) return;
  spares->bytes += buffer.capacity();
  spares->buffers.push_back(std::move(buffer));
}

std::string TakeSpareBuffer() {
  Spares* const spares = SparesOfThread();
  if (spares == nullptr || spares->buffers.empty()) return {};
  std::string buffer = std::move(spares->buffers.back());
  spares->buffers.pop_back();
  spares->bytes -= buffer.capacity();
  return buffer;
}

}  // namespace qs::internal
