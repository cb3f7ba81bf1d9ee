#include "lib/storage/table_properties.h"

#include <gmock/gmock.h>
#include <rocksdb/file_system.h>
#include <rocksdb/sst_file_writer.h>

#include <fstream>

#include "lib/storage/memory_pool.h"
#include "lib/storage/tuning.h"
#include "tests/support/files.h"

namespace qs::internal {
namespace {

using ::testing::HasSubstr;

// The samples of deleted keys can make a table's properties large.
TEST(TableProperties, AreVerifiedHoweverLarge) {
  constexpr size_t kKeyBytes = 4 << 20;
  const test::TempDir dir;
  const std::string path = dir / "table.sst";
  const rocksdb::Options options(
      {}, TuneColumn(Column::kData, {.memory = std::make_shared<MemoryPool>(16 << 20)}));
  rocksdb::SstFileWriter writer(rocksdb::EnvOptions(), options);
  ASSERT_TRUE(writer.Open(path).ok());
  for (int i = 1; i < 256; ++i) ASSERT_TRUE(writer.Delete(std::string(i, 'a')).ok());
  ASSERT_TRUE(writer.Delete(std::string(kKeyBytes, 'b')).ok());
  ASSERT_TRUE(writer.Finish().ok());

  const auto open = [&] {
    std::unique_ptr<rocksdb::FSRandomAccessFile> file;
    return WithVerifiedProperties(rocksdb::FileSystem::Default())
        ->NewRandomAccessFile(path, {}, &file, nullptr)
        .ToString();
  };
  EXPECT_EQ(open(), "OK");
  std::string bytes = test::ReadFile(path);
  bytes[bytes.size() - kKeyBytes / 2] ^= 1;
  std::ofstream(path, std::ios::binary) << bytes;
  EXPECT_THAT(open(), HasSubstr("checksum mismatch in the properties"));
}

}  // namespace
}  // namespace qs::internal
