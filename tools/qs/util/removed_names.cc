#include "util/removed_names.h"

#include <sys/inotify.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace qs::program {

RemovedNames::RemovedNames(const std::string& folder)
    : events_(inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) {
  if (inotify_add_watch(events_.get(), folder.c_str(), IN_DELETE | IN_MOVE) < 0) events_ = {};
}

std::optional<std::vector<std::string>> RemovedNames::Take() {
  if (!events_.is_open()) return std::nullopt;
  std::vector<std::string> names;
  bool complete = true;
  alignas(inotify_event) std::array<char, 4096> buffer;
  ssize_t size = 0;
  while ((size = read(events_.get(), buffer.data(), buffer.size())) > 0) {
    for (const char* at = buffer.data(); at < buffer.data() + size;) {
      const auto* event = reinterpret_cast<const inotify_event*>(at);
      at += sizeof(inotify_event) + event->len;
      // An event without a name says that others were dropped, or that the folder is gone.
      if (event->len == 0) {
        complete = false;
      } else {
        names.emplace_back(event->name);
      }
    }
  }
  if (!complete || errno != EAGAIN) return std::nullopt;
  return names;
}

}  // namespace qs::program
