#include "resp/client_state.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "resp/queries.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxTokenBytes = size_t{8} << 10;

Node* Find(const Nodes& nodes, const std::string& name) {
  const auto found = nodes.find(name);
  return found == nodes.end() ? nullptr : found->second;
}

}  // namespace

ClientState::ClientState(RespService& service, Connection& connection, int64_t id)
    : service_(service),
      connection_(connection),
      id_(id),
      database_(NameOf("0")),
      node_(Find(service.nodes, database_)) {}

// Numbers are never given out by the order of the names, which adding a database would shift.
std::string ClientState::NameOf(std::string_view wanted) const {
  for (size_t number = 0; number < service_.numbered.size(); ++number) {
    if (wanted == std::to_string(number)) return service_.numbered[number];
  }
  if (wanted != "0" || service_.nodes.contains("0")) return std::string(wanted);
  return service_.nodes.size() == 1 ? service_.nodes.begin()->first : std::string(kDefaultDatabase);
}

absl::Status ClientState::CheckRead(std::string_view authorization,
                                    std::string_view database) const {
  return service_.access->Check(authorization, connection_.peer_names(), database, Right::kRead);
}

void ClientState::CheckAccess() {
  access_ = CheckRead(authorization_, database_);
  if (access_.ok() && node_ == nullptr) {
    access_ = Invalid("this server has no database 0; SELECT one by its name");
  }
}

void ClientState::Answer(const Command& command, std::string& out) {
  if (command.verb == Verb::kClient) return AnswerClient(command.arguments, {out, version_});
  // A user's name, which clients may send before the password, means nothing here.
  const std::string error = command.verb == Verb::kHello  ? Hello(command.arguments)
                            : command.verb == Verb::kAuth ? Authenticate(command.arguments.back())
                                                          : Select(command.arguments[0]);
  Reply reply(out, version_);
  if (!error.empty()) return reply.Error(error);
  command.verb == Verb::kHello ? Describe(reply) : reply.Simple("OK");
}

std::string ClientState::Authenticate(std::string_view token) {
  // No token is this long, so cutting one short cannot make it valid.
  std::string authorization = fmt::format("Bearer {}", token.substr(0, kMaxTokenBytes));
  // A token that may not read this database is still good, since SELECT comes after AUTH.
  if (absl::IsUnauthenticated(CheckRead(authorization, database_))) {
    connection_.ReportRefusedCredentials("it has no valid token");
    return "WRONGPASS invalid username-password pair or user is disabled.";
  }
  authorization_ = std::move(authorization);
  CheckAccess();
  return "";
}

std::string ClientState::Select(std::string_view wanted) {
  std::string name = NameOf(wanted);
  // First, so that a token does not tell which other databases exist.
  if (const absl::Status allowed = CheckRead(authorization_, name); !allowed.ok()) {
    connection_.ReportRefusedCredentials("it lacks the right that it needs");
    return "NOPERM " + Message(allowed);
  }
  Node* const node = Find(service_.nodes, name);
  if (node == nullptr) return "ERR DB index is out of range";
  database_ = std::move(name);
  node_ = node;
  CheckAccess();
  return "";
}

std::string ClientState::SetName(std::string_view name) {
  if (name.size() > kMaxNameBytes) return "ERR the name is too long";
  if (!std::ranges::all_of(name, absl::ascii_isgraph)) {
    return "ERR Client names cannot contain spaces, newlines or special characters.";
  }
  name_ = name;
  return "";
}

std::string ClientState::Hello(Arguments arguments) {
  if (!arguments.empty() && arguments[0] != "2" && arguments[0] != "3") {
    return ParseCount(arguments[0]).ok() ? "NOPROTO unsupported protocol version"
                                         : "ERR Protocol version is not an integer or out of range";
  }
  for (size_t i = 1; i < arguments.size();) {
    const bool is_auth = EqualsIgnoreCase(arguments[i], "auth");
    const size_t end = i + (is_auth ? 3 : 2);
    if (end > arguments.size() || !(is_auth || EqualsIgnoreCase(arguments[i], "setname"))) {
      return "ERR Syntax error in HELLO option";  // Not quoted, since it may be a token.
    }
    std::string error = is_auth ? Authenticate(arguments[end - 1]) : SetName(arguments[end - 1]);
    if (!error.empty()) return error;
    i = end;
  }
  if (!is_authenticated()) return "NOAUTH HELLO needs AUTH, before it or as its option";
  if (!arguments.empty()) version_ = arguments[0] == "3" ? RespVersion::k3 : RespVersion::k2;
  return "";
}

void ClientState::Describe(Reply reply) const {
  const bool is_root = node() != nullptr && node()->position().role == Role::kRoot;
  reply.Map(7);
  for (const std::string_view text : {"server", "qs", "version"}) reply.Bulk(text);
  reply.Bulk(kRedisVersion);
  reply.Bulk("proto");
  reply.Integer(static_cast<int64_t>(version_));
  reply.Bulk("id");
  reply.Integer(id_);
  for (const std::string_view text :
       {"mode", "standalone", "role", is_root ? "master" : "replica", "modules"}) {
    reply.Bulk(text);
  }
  reply.Array(0);
}

void ClientState::AnswerClient(Arguments arguments, Reply reply) {
  const auto is = [&](std::string_view name, size_t count) {
    return EqualsIgnoreCase(arguments[0], name) && arguments.size() == 1 + count;
  };
  if (is("id", 0)) return reply.Integer(id_);
  if (is("getname", 0)) return name_.empty() ? reply.Null() : reply.Bulk(name_);
  if (is("setinfo", 2)) return reply.Simple("OK");
  const std::string error =
      is("setname", 1) ? SetName(arguments[1])
                       : "ERR unknown subcommand; CLIENT has ID, GETNAME, SETNAME and SETINFO";
  error.empty() ? reply.Simple("OK") : reply.Error(error);
}

}  // namespace qs::program
