// The Redis commands that qs knows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace qs::program {

enum class Verb : uint8_t {
  // These read the database.
  kGet,
  kMget,
  kStrlen,
  kExists,
  kType,
  kTtl,
  kPttl,
  kDbsize,
  kScan,
  // These do not, but may be part of a transaction.
  kPing,
  kEcho,
  kInfo,
  // These are about the connection.
  kAuth,
  kHello,
  kSelect,
  kClient,
  kMulti,
  kExec,
  kDiscard,
  kQuit,
  // These are refused.
  kWrite,
  kWrongArity,
  kUnknown,
};

struct Command {
  // `words` must not be empty.
  static Command Of(std::span<const std::string_view> words);

  bool reads_data() const { return verb <= Verb::kScan; }
  bool is_query() const { return verb <= Verb::kInfo; }
  bool changes_client() const { return verb >= Verb::kAuth && verb <= Verb::kClient; }
  // Whether its arguments are keys, and whether it needs their values.
  bool takes_keys() const { return verb <= Verb::kPttl; }
  bool needs_values() const { return verb <= Verb::kStrlen; }

  Verb verb;
  std::string_view name;
  std::span<const std::string_view> arguments;
};

}  // namespace qs::program
