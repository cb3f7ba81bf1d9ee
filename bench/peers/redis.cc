#include "bench/peers/redis.h"

#include <hiredis/hiredis.h>

#include <stdexcept>

#include "bench/support/measure.h"

namespace qs::bench {

Redis::Redis(const std::filesystem::path& dir, const Redis* primary) : port_(FreePort()) {
  std::filesystem::create_directories(dir);
  // No snapshot or rewrite runs beside a measurement, and a load does not drop the replica.
  std::vector<std::string> command = {"redis-server",
                                      "--bind 127.0.0.1",
                                      "--port " + std::to_string(port_),
                                      "--unixsocket",
                                      unix_socket_,
                                      "--dir",
                                      dir,
                                      "--appendonly yes",
                                      "--appendfsync always",
                                      "--auto-aof-rewrite-percentage 0",
                                      "--save \"\"",
                                      "--repl-diskless-sync-delay 0",
                                      "--client-output-buffer-limit replica 0 0 0"};
  if (primary != nullptr) {
    command.push_back("--replicaof 127.0.0.1 " + std::to_string(primary->port_));
  }
  process_.emplace(command, dir / "log");
  const auto ready = [&] {
    process_->RequireRunning();
    connection_.reset(redisConnect("127.0.0.1", port_), redisFree);
    if (connection_ == nullptr || connection_->err != 0) return false;
    const auto info = Run({"INFO"});
    const std::string_view text(info->str, info->len);
    const auto says = [&](std::string_view line) { return text.find(line) != text.npos; };
    return says("aof_rewrite_in_progress:0") && says("aof_rewrite_scheduled:0") &&
           (primary == nullptr || says("master_link_status:up"));
  };
  Require(Eventually(60, ready), "Redis did not start");
}

void Redis::UseUnixSocket() {
  connection_.reset(redisConnectUnix(unix_socket_.c_str()), redisFree);
  Require(connection_ != nullptr && connection_->err == 0, "cannot connect to " + unix_socket_);
}

std::shared_ptr<redisReply> Redis::Run(const std::vector<std::string_view>& command) {
  std::vector<const char*> words(command.size());
  std::vector<size_t> sizes(command.size());
  for (size_t i = 0; i < command.size(); ++i) {
    words[i] = command[i].data();
    sizes[i] = command[i].size();
  }
  std::shared_ptr<redisReply> reply(
      static_cast<redisReply*>(redisCommandArgv(connection_.get(), static_cast<int>(words.size()),
                                                words.data(), sizes.data())),
      freeReplyObject);
  if (reply != nullptr && reply->type != REDIS_REPLY_ERROR) return reply;
  throw std::runtime_error(std::string("Redis: ") + (reply ? reply->str : connection_->errstr));
}

void Redis::Write(const Batch& batch) {
  std::vector<std::string_view> command = {"MSET"};
  for (const auto& [key, value] : batch.operations()) command.insert(command.end(), {key, *value});
  Run(command);
}

bool Redis::Contains(std::string_view key) { return Run({"GET", key})->type == REDIS_REPLY_STRING; }

}  // namespace qs::bench
