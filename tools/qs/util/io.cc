#include "util/io.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr size_t kReadBytes = size_t{64} << 10;
constexpr std::string_view kWipeLine = "\r\x1b[K";

std::atomic<bool> interrupted = false;

void ToStandardError(std::string_view text) {
  (void)std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace

absl::Status Print(std::string_view data) {
  if (std::fwrite(data.data(), 1, data.size(), stdout) == data.size()) return absl::OkStatus();
  return SystemError("cannot write to standard output");
}

absl::Status Flush() {
  if (std::fflush(stdout) == 0) return absl::OkStatus();
  return SystemError("cannot write to standard output");
}

void Note(std::string_view line) {
  (void)std::fflush(stdout);  // Keeps the two streams in order on a terminal.
  ToStandardError(fmt::format("{}{}\n", isatty(STDERR_FILENO) ? kWipeLine : "", OneLine(line)));
}

void CatchInterrupts() {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = true; };
  action.sa_flags = SA_RESETHAND;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

absl::Status CheckInterrupt() {
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Input>> Input::Open(const std::string& path) {
  const bool standard = path == "-";
  const int fd = standard ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const std::string name = standard ? "standard input" : path;
  if (fd < 0) return SystemError("cannot read " + name);
  return std::unique_ptr<Input>(new Input(fd, name));
}

Input::Input(int fd, std::string name) : fd_(fd), name_(std::move(name)) {
  struct stat info = {};
  if (fstat(fd_, &info) == 0 && S_ISREG(info.st_mode)) {
    start_offset_ = lseek(fd_, 0, SEEK_CUR);
    size_bytes_ = info.st_size - start_offset_;
  }
}

Input::~Input() { close(fd_); }

absl::Status Input::Fill() {
  if (!peeking_) buffer_.erase(0, std::exchange(consumed_, 0));
  const size_t held = buffer_.size();
  buffer_.resize(held + kReadBytes);
  ssize_t count = -1;
  do {
    QS_RETURN_IF_ERROR(CheckInterrupt());
    count = read(fd_, buffer_.data() + held, kReadBytes);
  } while (count < 0 && errno == EINTR);
  if (count < 0) return SystemError("cannot read " + name_);
  buffer_.resize(held + count);
  bytes_read_ += count;
  ended_ = count == 0;
  // Ctrl-C also ends the program that feeds a pipe, which must not pass for a complete file.
  return CheckInterrupt();
}

absl::StatusOr<std::string> Input::ReadAll(size_t max_bytes) {
  while (!ended_) {
    QS_RETURN_IF_ERROR(Fill());
    if (buffer_.size() > max_bytes) {
      return Invalid("{} is larger than the limit of {}", name_, ExactSize(max_bytes));
    }
  }
  return std::exchange(buffer_, {});
}

absl::StatusOr<std::string_view> Input::ReadLine(size_t max_bytes) {
  std::string_view rest;
  size_t length = 0;
  while (true) {
    rest = std::string_view(buffer_).substr(consumed_);
    while (length < rest.size() && rest[length] != '\n' && rest[length] != '\r') ++length;
    if (length > max_bytes) {
      return ErrorAt(line_ + 1, "the line is longer than the limit of " + ExactSize(max_bytes));
    }
    // A CR at the end of the buffer may be half of a CRLF.
    if (ended_ || length + 1 < rest.size() || rest.substr(length) == "\n") break;
    QS_RETURN_IF_ERROR(Fill());
  }
  std::string_view line = rest.substr(0, length + (rest.substr(length, 2) == "\r\n" ? 2 : 1));
  consumed_ += line.size();
  if (!line.empty() && ++line_ == 1) {
    if (line.starts_with("\xff\xfe") || line.starts_with("\xfe\xff")) {
      return ErrorAt(1, "the text is UTF-16; save it as UTF-8, or use iconv -f UTF-16 -t UTF-8");
    }
    line = WithoutByteOrderMark(line);
  }
  if (!line.empty()) unended_ = WithoutLineEnd(line).size() == line.size() && !Trim(line).empty();
  if (!IsText(line)) {
    return ErrorAt(line_,
                   "this is not UTF-8 text, or has a zero byte; save it as UTF-8, or unpack it");
  }
  return line;
}

absl::StatusOr<std::string> Input::ReadText(size_t max_bytes) {
  std::string text;
  while (true) {
    QS_ASSIGN_OR_RETURN(const std::string_view line, ReadLine(max_bytes));
    if (line.empty()) return text;
    const std::string_view content = WithoutLineEnd(line);
    text.append(content).append(content.size() < line.size() ? "\n" : "");
    if (text.size() > max_bytes) {
      return Invalid("{} is larger than the limit of {}", name_, ExactSize(max_bytes));
    }
  }
}

absl::StatusOr<std::vector<std::string>> Input::PeekLines(size_t count, size_t max_line_bytes) {
  constexpr size_t kMostBytes = size_t{1} << 20;
  peeking_ = true;
  const absl::Cleanup go_back = [this] {
    consumed_ = line_ = 0;
    peeking_ = false;
  };
  std::vector<std::string> lines;
  while (lines.size() < count && consumed_ < kMostBytes) {
    QS_ASSIGN_OR_RETURN(const std::string_view line, ReadLine(max_line_bytes));
    if (line.empty()) break;
    if (!Trim(line).empty()) lines.emplace_back(Trim(line));
  }
  return lines;
}

absl::Status Input::Rewind() {
  if (lseek(fd_, start_offset_, SEEK_SET) < 0) return SystemError("cannot rewind " + name_);
  buffer_.clear();
  consumed_ = line_ = bytes_read_ = 0;
  ended_ = false;
  return absl::OkStatus();
}

absl::Status Input::ErrorAt(uint64_t line, std::string_view message) const {
  return Invalid("{}, line {}: {}", name_, line, message);
}

Progress::Progress(std::string_view label, std::optional<uint64_t> total)
    : label_(label), total_(total), visible_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (drawn_ != absl::InfinitePast()) ToStandardError(kWipeLine);
}

void Progress::Advance(uint64_t done) {
  ++records_;
  if (!visible_ || absl::Now() - drawn_ < absl::Milliseconds(100)) return;
  drawn_ = absl::Now();
  std::string bar;
  if (total_.value_or(0) > 0) {
    const double share = std::min(1.0, static_cast<double>(done) / static_cast<double>(*total_));
    bar = fmt::format(" [{}] {:3.0f}%", Bar(share, 30, '-'), share * 100);
  }
  ToStandardError(fmt::format("{}{}{} {}", kWipeLine, label_, bar, Counted(records_, "record")));
}

std::string Bar(double share, size_t width, char rest) {
  std::string bar(std::lround(share * static_cast<double>(width)), '#');
  bar.resize(width, rest);
  return bar;
}

}  // namespace qs::program
