#include "resp/command_table.h"

#include <algorithm>
#include <cstdint>

#include "util/text.h"

namespace qs::program {
namespace {

constexpr size_t kAny = SIZE_MAX;

struct Row {
  std::string_view name;
  Verb verb;
  size_t fewest_arguments;
  size_t most_arguments;
};

// The most frequent come first.
constexpr Row kCommands[] = {
    {"get", Verb::kGet, 1, 1},          {"mget", Verb::kMget, 1, kAny},
    {"exists", Verb::kExists, 1, kAny}, {"multi", Verb::kMulti, 0, 0},
    {"exec", Verb::kExec, 0, 0},        {"ping", Verb::kPing, 0, 1},
    {"strlen", Verb::kStrlen, 1, 1},    {"type", Verb::kType, 1, 1},
    {"ttl", Verb::kTtl, 1, 1},          {"pttl", Verb::kPttl, 1, 1},
    {"dbsize", Verb::kDbsize, 0, 0},    {"scan", Verb::kScan, 1, kAny},
    {"echo", Verb::kEcho, 1, 1},        {"info", Verb::kInfo, 0, kAny},
    {"auth", Verb::kAuth, 1, 2},        {"hello", Verb::kHello, 0, kAny},
    {"select", Verb::kSelect, 1, 1},    {"client", Verb::kClient, 1, kAny},
    {"discard", Verb::kDiscard, 0, 0},  {"quit", Verb::kQuit, 0, kAny},
};

// Those that a Redis replica refuses.
constexpr std::string_view kWrites[] = {
    "append",
    "bitfield",
    "bitop",
    "blmove",
    "blmpop",
    "blpop",
    "brpop",
    "brpoplpush",
    "bzmpop",
    "bzpopmax",
    "bzpopmin",
    "copy",
    "decr",
    "decrby",
    "del",
    "expire",
    "expireat",
    "flushall",
    "flushdb",
    "geoadd",
    "georadius",
    "georadiusbymember",
    "geosearchstore",
    "getdel",
    "getex",
    "getset",
    "hdel",
    "hincrby",
    "hincrbyfloat",
    "hmset",
    "hset",
    "hsetnx",
    "incr",
    "incrby",
    "incrbyfloat",
    "linsert",
    "lmove",
    "lmpop",
    "lpop",
    "lpush",
    "lpushx",
    "lrem",
    "lset",
    "ltrim",
    "migrate",
    "move",
    "mset",
    "msetnx",
    "persist",
    "pexpire",
    "pexpireat",
    "pfadd",
    "pfdebug",
    "pfmerge",
    "psetex",
    "rename",
    "renamenx",
    "restore",
    "restore-asking",
    "rpop",
    "rpoplpush",
    "rpush",
    "rpushx",
    "sadd",
    "sdiffstore",
    "set",
    "setbit",
    "setex",
    "setnx",
    "setrange",
    "sinterstore",
    "smove",
    "sort",
    "spop",
    "srem",
    "sunionstore",
    "swapdb",
    "unlink",
    "xack",
    "xadd",
    "xautoclaim",
    "xclaim",
    "xdel",
    "xgroup",
    "xreadgroup",
    "xsetid",
    "xtrim",
    "zadd",
    "zdiffstore",
    "zincrby",
    "zinterstore",
    "zmpop",
    "zpopmax",
    "zpopmin",
    "zrangestore",
    "zrem",
    "zremrangebylex",
    "zremrangebyrank",
    "zremrangebyscore",
    "zunionstore",
};

}  // namespace

Command Command::Of(std::span<const std::string_view> words) {
  Command command = {Verb::kUnknown, words.front(), words.subspan(1)};
  const auto is_named = [&](std::string_view name) { return EqualsIgnoreCase(name, command.name); };
  for (const Row& row : kCommands) {
    if (!is_named(row.name)) continue;
    const size_t count = command.arguments.size();
    const bool fits = count >= row.fewest_arguments && count <= row.most_arguments;
    return {fits ? row.verb : Verb::kWrongArity, row.name, command.arguments};
  }
  if (std::ranges::any_of(kWrites, is_named)) command.verb = Verb::kWrite;
  return command;
}

}  // namespace qs::program
