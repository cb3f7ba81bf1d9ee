// What a Redis client has said about itself, and the commands by which it does: HELLO, AUTH, SELECT
// and CLIENT.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "net/connection.h"
#include "resp/command_table.h"
#include "resp/reply.h"
#include "resp/service.h"

namespace qs::program {

class ClientState {
 public:
  ClientState(RespService& service, Connection& connection, int64_t id);

  // Asks the policy again, since a token can be revoked at any time.
  void CheckAccess();

  // These three are as of the last CheckAccess.
  bool is_authenticated() const { return !absl::IsUnauthenticated(access_); }
  // Null if the selected database is missing or may not be read; then `access` says which.
  Node* node() const { return access_.ok() ? node_ : nullptr; }
  const absl::Status& access() const { return access_; }

  RespVersion version() const { return version_; }

  // Appends the reply to one of the four commands.
  void Answer(const Command& command, std::string& out);

 private:
  using Arguments = std::span<const std::string_view>;

  // These return the line of an error, or nothing if they have succeeded.
  std::string Authenticate(std::string_view token);
  std::string Select(std::string_view wanted);
  std::string SetName(std::string_view name);
  std::string Hello(Arguments arguments);

  void Describe(Reply reply) const;
  void AnswerClient(Arguments arguments, Reply reply);
  absl::Status CheckRead(std::string_view authorization, std::string_view database) const;
  std::string NameOf(std::string_view wanted) const;

  RespService& service_;
  Connection& connection_;
  const int64_t id_;
  RespVersion version_ = RespVersion::k2;
  std::string authorization_;  // In the form of HTTP's header.
  std::string name_;
  std::string database_;
  Node* node_ = nullptr;
  absl::Status access_ = absl::UnauthenticatedError("");
};

}  // namespace qs::program
