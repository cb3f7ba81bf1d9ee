// Usage: qs_fuzz --list
//        qs_fuzz --NAME FOLDER [LIBFUZZER_FLAG...]   Adds the seeds to FOLDER, and fuzzes from
//        there. qs_fuzz --NAME FILE                         Runs one saved input.
//
// libFuzzer has the main function, and ignores arguments that start with two dashes.
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <map>

#include "tests/fuzz/fuzzer.h"
#include "tests/support/files.h"

namespace qs::internal {
namespace {

std::map<std::string_view, Fuzzer>& ByName() {
  static std::map<std::string_view, Fuzzer> fuzzers;
  return fuzzers;
}

const Fuzzer* chosen = nullptr;

void Choose(const std::vector<std::string>& args) {
  if (args.size() == 2 && args[1] == "--list") {
    for (const auto& [name, fuzzer] : ByName()) {
      std::cout << name << (fuzzer.repeatable ? " repeatable" : " varying") << std::endl;
    }
    std::_Exit(0);
  }
  if (args.size() < 3 || !args[1].starts_with("--") || !ByName().contains(args[1].substr(2))) {
    std::cerr << "usage: qs_fuzz --list, or qs_fuzz --NAME FOLDER_OR_FILE [LIBFUZZER_FLAG...]\n";
    std::_Exit(2);
  }
  chosen = &ByName().at(args[1].substr(2));
  if (std::filesystem::is_regular_file(args[2])) return;
  std::filesystem::create_directories(args[2]);
  int count = 0;
  for (const std::string& seed : chosen->seeds()) {
    test::WriteFile(args[2] + "/seed-" + std::to_string(++count), seed);
  }
}

}  // namespace

Fuzzers::Fuzzers(std::initializer_list<Fuzzer> fuzzers) {
  for (const Fuzzer& fuzzer : fuzzers) {
    Require(ByName().emplace(fuzzer.name, fuzzer).second, "each fuzzer has its own name");
  }
}

void Require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "violated: %s\n", property);
  std::abort();
}

std::string FileWith(std::string_view contents) {
  static const int file = memfd_create("input", MFD_CLOEXEC);
  const auto size = static_cast<ssize_t>(contents.size());
  Require(ftruncate(file, 0) == 0 && pwrite(file, contents.data(), size, 0) == size,
          "the input can be saved");
  return "/proc/self/fd/" + std::to_string(file);
}

}  // namespace qs::internal

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  qs::internal::Choose({*argv, *argv + *argc});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  qs::internal::chosen->run({reinterpret_cast<const char*>(data), size});
  return 0;
}
