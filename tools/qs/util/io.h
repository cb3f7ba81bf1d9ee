// Standard input, output and error, and files read in their place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace qs::program {

// Data, for standard output. Buffered; Flush reports a write that failed late.
absl::Status Print(std::string_view data);
absl::Status Flush();
// One line for a person, on standard error.
void Note(std::string_view line);

// From now on the first SIGINT or SIGTERM only makes CheckInterrupt and reads of an Input fail, so
// that the command can say how far it got.
void CatchInterrupts();
absl::Status CheckInterrupt();

// A file, or standard input for the path "-".
class Input {
 public:
  static absl::StatusOr<std::unique_ptr<Input>> Open(const std::string& path);
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input();

  absl::StatusOr<std::string> ReadAll(size_t max_bytes);

  // The next line with its LF, CRLF or CR; empty at the end. It is valid until the next call.
  // Drops a byte-order mark, and refuses anything but UTF-8 text.
  absl::StatusOr<std::string_view> ReadLine(size_t max_bytes);

  // The remaining lines as one text, with LF for each line end.
  absl::StatusOr<std::string> ReadText(size_t max_bytes);

  // Up to `count` of the first lines that are not blank, trimmed. They are still to be read
  // afterwards, even from a pipe. Call it before any other read.
  absl::StatusOr<std::vector<std::string>> PeekLines(size_t count, size_t max_line_bytes);

  // Only a regular file has a size and can be rewound.
  std::optional<uint64_t> size_bytes() const { return size_bytes_; }
  absl::Status Rewind();

  const std::string& name() const { return name_; }
  uint64_t line() const { return line_; }  // Of the last ReadLine, from 1.
  uint64_t bytes_read() const { return bytes_read_; }
  // Whether the last line that was read is not blank and has no line end.
  bool unended() const { return unended_; }

  // An error that names this input and a line.
  absl::Status ErrorAt(uint64_t line, std::string_view message) const;

 private:
  Input(int fd, std::string name);
  absl::Status Fill();

  int fd_;
  std::string name_;
  std::optional<uint64_t> size_bytes_;
  int64_t start_offset_ = 0;
  std::string buffer_;
  size_t consumed_ = 0;  // Of `buffer_`.
  bool ended_ = false;
  bool unended_ = false;
  bool peeking_ = false;  // The buffer keeps what has been consumed.
  uint64_t line_ = 0;
  uint64_t bytes_read_ = 0;
};

// A bar on standard error, if that is a terminal. It is wiped when destroyed.
class Progress {
 public:
  Progress(std::string_view label, std::optional<uint64_t> total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Counts one record. `done` is in the unit of `total`.
  void Advance(uint64_t done);

 private:
  std::string label_;
  std::optional<uint64_t> total_;
  bool visible_;
  uint64_t records_ = 0;
  absl::Time drawn_ = absl::InfinitePast();
};

// "#####-----" for a share of 0.5 and a width of 10.
std::string Bar(double share, size_t width, char rest);

}  // namespace qs::program
