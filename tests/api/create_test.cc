// What opening a root may create and delete.
#include <filesystem>

#include "tests/api/common.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;

TEST(CreateIfMissing, OffRefusesAMissingOrEmptyDirectoryAndLeavesItSo) {
  const TempDir temp;
  const StoreOptions existing = {.dir = temp / "root", .create_if_missing = false};
  EXPECT_THAT(Store::Open(existing), StatusIs(kNotFound, HasSubstr(existing.dir)));
  EXPECT_FALSE(fs::exists(existing.dir));

  fs::create_directory(existing.dir);
  EXPECT_THAT(Store::Open(existing), StatusIs(kNotFound));
  EXPECT_TRUE(fs::is_empty(existing.dir));

  Put(*Must(Store::Open({.dir = existing.dir})), "k", "v");
  EXPECT_EQ(Must(Store::Open(existing))->index(), 1);
}

TEST(Opening, LeavesTheUsersFilesInTheDirectory) {
  const TempDir temp;
  Put(*Must(Store::Open({.dir = temp.path()})), "k", "v");
  const std::vector<std::string> names = {"seed.load", "notes.tmp", "old.dbtmp"};
  for (const std::string& name : names) WriteFile(temp / name, name);
  Must(Store::Open({.dir = temp.path()}));
  for (const std::string& name : names) EXPECT_EQ(ReadFile(temp / name), name);
}

}  // namespace
}  // namespace qs::test
