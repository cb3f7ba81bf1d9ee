#include "resp/session.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "net/connection.h"
#include "qs/front_end.h"
#include "resp/client_state.h"
#include "resp/memory_source.h"
#include "resp/parser.h"
#include "resp/slow_queries.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr size_t kMaxCommandBytes = size_t{1} << 20;
constexpr size_t kMaxTransactionBytes = size_t{8} << 20;
constexpr size_t kMaxPipelineBytes = size_t{32} << 20;
constexpr size_t kMaxStrangerCommandBytes = size_t{16} << 10;
// The keys of this many commands are prefetched together, or go to a worker together.
constexpr size_t kGroupCommands = 32;
constexpr size_t kMostPrefetchedKeys = 128;
// Clients keep pools of connections, and expect Redis to leave them open.
constexpr std::chrono::hours kNoTimeout{24 * 365 * 10};

// The commands at the front of a connection's input. The sessions of a listener share one, so that
// a command allocates nothing.
class Group {
 public:
  // Returns how the parsing of the last command ended.
  Parsed Parse(std::string_view input, size_t max_command_bytes) {
    input_ = input;
    words_.clear();
    ends_.clear();
    commands_.clear();
    Parsed parsed = {Parsed::kIncomplete};
    for (size_t at = 0; at < input.size() && ends_.size() < kGroupCommands;) {
      parsed = ParseCommand(input.substr(at), max_command_bytes, words_);
      if (parsed.state != Parsed::kComplete) break;
      ends_.push_back({at += parsed.bytes, words_.size()});
    }
    size_t first = 0;
    for (const End& end : ends_) {
      std::optional<Command>& command = commands_.emplace_back();
      if (end.word > first) command = Command::Of({&words_[first], end.word - first});
      first = end.word;
    }
    return parsed;
  }

  size_t size() const { return commands_.size(); }
  // None for an empty command, which gets no reply.
  const std::optional<Command>& operator[](size_t i) const { return commands_[i]; }
  // Of the commands from `begin` up to but without `end`.
  std::string_view Bytes(size_t begin, size_t end) const {
    const size_t first = begin == 0 ? 0 : ends_[begin - 1].byte;
    return input_.substr(first, ends_[end - 1].byte - first);
  }

  void PrefetchKeys(Node& node) {
    keys_.clear();
    for (const std::optional<Command>& command : commands_) {
      if (!command || !command->takes_keys()) continue;
      for (const std::string_view key : command->arguments) {
        if (keys_.size() == kMostPrefetchedKeys) break;
        keys_.push_back(key);
      }
    }
    MemoryReader(node).Prefetch(keys_);
  }

 private:
  struct End {
    size_t byte;
    size_t word;
  };

  std::string_view input_;
  std::vector<std::string_view> words_;
  std::vector<End> ends_;
  std::vector<std::optional<Command>> commands_;
  std::vector<std::string_view> keys_;
};

struct Shared {
  RespService& service;
  Group group = {};
  StoredEntry value = {};
  int64_t last_id = 0;
};

struct Transaction {
  explicit Transaction(BufferBudget& budget) : claim(budget) {}

  std::string commands;
  BufferBudget::Claim claim;
  bool reads_data = false;
  bool failed = false;
};

class RespSession final : public Session {
 public:
  RespSession(Connection& connection, Shared& shared)
      : connection_(connection),
        shared_(shared),
        client_(shared.service, connection, ++shared.last_id) {}

  size_t Serve(std::string_view input) override {
    size_t used = std::exchange(answered_bytes_, 0);
    if (input.size() - used < needed_bytes_) return used;
    needed_bytes_ = 1;
    Refresh();
    Group& group = shared_.group;
    while (used < input.size() && connection_.ready()) {
      const Parsed last =
          group.Parse(input.substr(used),
                      client_.is_authenticated() ? kMaxCommandBytes : kMaxStrangerCommandBytes);
      // What ended a group is parsed again after it, when an AUTH may have raised the limit.
      if (group.size() == 0) {
        if (last.state == Parsed::kIncomplete) {
          needed_bytes_ = last.bytes;
          break;
        }
        NewReply().Error(fmt::format("ERR Protocol error: {}", last.error));
        connection_.CloseAfterOutput();
        return input.size();
      }
      if (memory_ != nullptr) group.PrefetchKeys(*memory_);
      for (size_t i = 0; i < group.size() && connection_.ready(); ++i) {
        if (group[i] && !Run(*group[i], group.Bytes(i, i + 1))) {
          RunRestSlowly(i);
        } else {
          used += group.Bytes(i, i + 1).size();
        }
      }
    }
    if (shared_.value.bytes.capacity() > MemorySource::kMaxReplyBytes) {
      std::string().swap(shared_.value.bytes);
    }
    return used;
  }

  std::optional<std::chrono::seconds> IdleTimeout() const override {
    return client_.is_authenticated() ? std::chrono::seconds(kNoTimeout) : kUsualIdleTimeout;
  }

  size_t ReadAheadBytes() const override {
    return client_.is_authenticated() ? kMaxPipelineBytes : 0;
  }

 private:
  Reply NewReply() { return {connection_.output(), client_.version()}; }

  // Once for all the commands that arrived together, and when the client has changed its state.
  void Refresh() {
    client_.CheckAccess();
    memory_ = client_.node();
    if (memory_ != nullptr && MayBeDeposed(memory_->position())) memory_ = nullptr;
  }

  // Returns false, having done nothing, for a query that needs a worker.
  bool Run(const Command& command, std::string_view bytes) {
    if (const std::string refusal = Refusal(command); !refusal.empty()) {
      NewReply().Error(refusal);
      if (command.verb == Verb::kExec) transaction_.reset();
      if (transaction_) transaction_->failed = true;
    } else if (!command.is_query()) {
      Control(command);
    } else if (transaction_) {
      Enqueue(command, bytes);
    } else {
      MemorySource source(memory_, /*pin=*/command.arguments.size() > 1, shared_.value);
      Reply reply = NewReply();
      return Keep(AnswerQuery(command, source, reply).ok(), reply);
    }
    return true;
  }

  // The line of the error. Empty if the command may run.
  std::string Refusal(const Command& command) {
    const Verb verb = command.verb;
    if (verb == Verb::kWrongArity) {
      return fmt::format("ERR wrong number of arguments for '{}' command", command.name);
    }
    if (verb == Verb::kUnknown) {
      return fmt::format("ERR unknown command '{}'", command.name.substr(0, 128));
    }
    if (!client_.is_authenticated() && verb != Verb::kAuth && verb != Verb::kHello &&
        verb != Verb::kQuit) {
      connection_.ReportRefusedCredentials("it has no valid token");
      return "NOAUTH Authentication required.";
    }
    if (verb == Verb::kWrite) return "READONLY You can't write against a read only replica.";
    const bool reads_data =
        command.reads_data() || (verb == Verb::kExec && transaction_ && transaction_->reads_data);
    if (reads_data && client_.node() == nullptr) {
      if (!absl::IsPermissionDenied(client_.access())) return "ERR " + Message(client_.access());
      connection_.ReportRefusedCredentials("it lacks the right that it needs");
      return "NOPERM " + Message(client_.access());
    }
    if (transaction_ && command.changes_client()) {
      return "ERR Command not allowed inside a transaction";
    }
    return "";
  }

  // Finishes a reply from memory. If memory has not `answered`, erases it and returns false.
  bool Keep(bool answered, Reply& reply) {
    if (!answered) {
      reply.Erase();
    } else if (const absl::Status room = connection_.ReserveReply(reply.size()); !room.ok()) {
      ReplaceWithError(room, reply);
    }
    return answered;
  }

  void Control(const Command& command) {
    if (command.changes_client()) {
      client_.Answer(command, connection_.output());
      return Refresh();
    }
    if (command.verb == Verb::kQuit) {
      connection_.CloseAfterOutput();
    } else if (command.verb == Verb::kMulti) {
      if (transaction_) return NewReply().Error("ERR MULTI calls can not be nested");
      transaction_.emplace(connection_.budget());
    } else if (!transaction_) {
      return NewReply().Error(command.verb == Verb::kExec ? "ERR EXEC without MULTI"
                                                          : "ERR DISCARD without MULTI");
    } else if (command.verb == Verb::kExec) {
      return Exec();
    } else {
      transaction_.reset();
    }
    NewReply().Simple("OK");
  }

  void Enqueue(const Command& command, std::string_view bytes) {
    const size_t size = transaction_->commands.size() + bytes.size();
    if (size > kMaxTransactionBytes || !transaction_->claim.Resize(size)) {
      transaction_->failed = true;
      return NewReply().Error("ERR the server has no room for a transaction this large");
    }
    transaction_->commands += bytes;
    transaction_->reads_data |= command.reads_data();
    NewReply().Simple("QUEUED");
  }

  void Exec() {
    if (transaction_->failed) {
      NewReply().Error("EXECABORT Transaction discarded because of previous errors.");
    } else if (transaction_->commands.size() > kMaxCommandBytes || !ExecFromMemory()) {
      // The transaction lasts until the reply, so that its memory stays counted.
      return RunSlowly(std::move(transaction_->commands), /*is_transaction=*/true);
    }
    transaction_.reset();
  }

  bool ExecFromMemory() {
    const CommandList list(transaction_->commands);
    MemorySource source(memory_, /*pin=*/true, shared_.value);
    Reply reply = NewReply();
    reply.Array(list.commands.size());
    const auto answer = [&](const Command& command) {
      return source.CheckRoom(reply).ok() && AnswerQuery(command, source, reply).ok();
    };
    return Keep(std::ranges::all_of(list.commands, answer), reply);
  }

  // The reads that follow go along, so that a proxy fetches their values together.
  void RunRestSlowly(size_t first) {
    const Group& group = shared_.group;
    size_t end = first + 1;
    while (client_.node() != nullptr && end < group.size() && group[end] &&
           group[end]->is_query()) {
      ++end;
    }
    RunSlowly(std::string(group.Bytes(first, end)), /*is_transaction=*/false);
  }

  void RunSlowly(std::string commands, bool is_transaction) {
    SlowQueries queries = {client_.node(), std::move(commands), is_transaction, client_.version()};
    RespService& service = shared_.service;
    service.reads.Run([this, &service, queries = std::move(queries),
                       resume = connection_.Suspend()](const ReadPool::Attempt& attempt) {
      std::optional<SlowReplies> replies = AnswerSlowly(queries, service.cursors, attempt);
      if (!replies) return false;
      resume([this, replies = *std::move(replies)]() mutable { Send(std::move(replies)); });
      return true;
    });
  }

  void Send(SlowReplies replies) {
    transaction_.reset();
    answered_bytes_ = replies.command_bytes;
    const absl::Status room = connection_.ReserveReply(replies.bytes.size());
    if (room.ok()) return connection_.Write(std::move(replies.bytes));
    for (size_t i = 0; i < replies.count; ++i) NewReply().Error("ERR " + Message(room));
  }

  Connection& connection_;
  Shared& shared_;
  ClientState client_;
  Node* memory_ = nullptr;  // The client's database, if its memory may be read.
  std::optional<Transaction> transaction_;
  size_t answered_bytes_ = 0;  // At the front of the input, by a worker.
  size_t needed_bytes_ = 1;    // Of input, before there can be another command.
};

}  // namespace

SessionFactory RespSessions(RespService& service) {
  return [shared = std::make_shared<Shared>(Shared{service})](Connection& connection) {
    return std::make_unique<RespSession>(connection, *shared);
  };
}

}  // namespace qs::program
