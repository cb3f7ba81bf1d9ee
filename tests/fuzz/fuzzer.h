// How a file adds its fuzzers to qs_fuzz.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace qs::internal {

using Seeds = std::vector<std::string>;

struct Fuzzer {
  std::string_view name;
  // What it keeps between inputs must be thread_local, so that it is destroyed before the static
  // objects of RocksDB and gRPC.
  void (*run)(std::string_view input);
  // Good inputs, from which libFuzzer makes the others.
  Seeds (*seeds)();
  // Whether one -seed always leads to the same inputs. libFuzzer keeps the inputs that reach new
  // code, so that is not so if threads, clocks or random numbers affect the code or the seeds.
  bool repeatable = true;
};

// Define one for each file, outside any function.
struct Fuzzers {
  Fuzzers(std::initializer_list<Fuzzer> fuzzers);
};

// Aborts, naming the property, unless it holds.
void Require(bool holds, const char* property);

// For parsers that take a path. The file is in memory, and the next call replaces its contents.
std::string FileWith(std::string_view contents);

}  // namespace qs::internal
