// Queries that a worker answers, since they may wait for the disk or a fetch.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "qs/node.h"
#include "resp/command_table.h"
#include "resp/reply.h"
#include "resp/scan_cursors.h"
#include "serve/read_pool.h"

namespace qs::program {

// Commands, parsed from bytes that are known to be whole commands and that must outlive this.
struct CommandList {
  explicit CommandList(std::string_view bytes);
  CommandList(const CommandList&) = delete;
  CommandList& operator=(const CommandList&) = delete;

  std::vector<std::string_view> words;
  std::vector<Command> commands;
  std::vector<size_t> ends;  // Of each command in the bytes.
};

struct SlowQueries {
  Node* node;
  std::string commands;  // As they were sent.
  bool is_transaction;   // Then they have one reply, an array.
  RespVersion version;
};

struct SlowReplies {
  std::string bytes;
  size_t count = 0;
  size_t command_bytes = 0;  // Of those that were answered.
};

// Answers at one index. Outside a transaction it stops early if the replies grow large. Returns
// none if the attempt has to be repeated.
std::optional<SlowReplies> AnswerSlowly(const SlowQueries& queries, ScanCursors& cursors,
                                        const ReadPool::Attempt& attempt);

}  // namespace qs::program
