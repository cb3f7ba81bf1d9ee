// The smallest program: write a key and read it back.
#include <iostream>

#include "qs/qs.h"

namespace {

absl::Status Greet(const char* dir) {
  const auto store = qs::Store::Open({.dir = dir});
  if (!store.ok()) return store.status();
  const auto index = (*store)->Write(qs::Batch().Put("greeting", "hello"));
  if (!index.ok()) return index.status();

  const qs::Result result = (*store)->Get("greeting");
  if (!result.ok()) return result.status();
  if (!result->has_value()) return absl::NotFoundError("the greeting is absent");
  std::cout << (*result)->value << " at index " << (*result)->index << '\n';
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 2 ? Greet(argv[1]) : absl::InvalidArgumentError("usage: hello DIR");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
