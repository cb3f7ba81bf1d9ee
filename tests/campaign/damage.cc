#include "tests/campaign/damage.h"

#include <rocksdb/sst_file_reader.h>
#include <rocksdb/table_properties.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

namespace qs::campaign {
namespace {

namespace fs = std::filesystem;

// Empty for a file that is being written, or is damaged already.
std::string KindOf(const fs::path& path) {
  const std::string name = path.filename();
  if (path.extension() == ".log") return "write-ahead log";
  if (path.extension() != ".sst") return name.substr(0, name.find('-'));
  rocksdb::SstFileReader table((rocksdb::Options()));
  return table.Open(path).ok() ? "table of " + table.GetTableProperties()->column_family_name : "";
}

}  // namespace

const char* NameOf(Harm harm) {
  return std::array{"flip", "cut", "delete", "older copy"}[static_cast<size_t>(harm)];
}

std::map<std::string, std::string> FilesByKind(const std::string& dir, Dice& dice) {
  std::map<std::string, std::vector<std::string>> all;
  std::error_code gone;
  for (fs::recursive_directory_iterator it(dir, gone), end; it != end; it.increment(gone)) {
    if (it->is_regular_file(gone)) all[KindOf(*it)].push_back(it->path().lexically_relative(dir));
  }
  all.erase("");
  std::map<std::string, std::string> files;
  for (auto& [kind, paths] : all) {
    std::ranges::sort(paths);
    files[kind] = dice.Pick(paths);
  }
  return files;
}

bool IsExpendable(const std::string& kind) {
  return kind == "table of log" || kind == "table of mvcc" || kind == "OPTIONS" ||
         kind == "IDENTITY" || kind == "LOCK" || kind.ends_with(".hint");
}

bool Damage(const std::string& path, Harm harm, Dice& dice, const std::string& older) {
  std::error_code gone;
  if (harm == Harm::kDelete) return fs::remove(path, gone);
  const std::string contents = ContentsOf(path);
  // A record of what was synced is mostly padding.
  const size_t size = contents.find_last_not_of('\0') + 1;
  if (size == 0 || (harm == Harm::kOlderCopy && (older.empty() || older == contents))) return false;

  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const uint64_t at = dice.Below(size);
  if (harm == Harm::kFlip) {
    file.seekp(static_cast<std::streamoff>(at));
    file.put(static_cast<char>(contents[at] ^ (1 << dice.Below(8))));
  } else if (harm == Harm::kCut) {
    fs::resize_file(path, at, gone);
  } else {
    file << older << std::flush;
    fs::resize_file(path, older.size(), gone);
  }
  return true;
}

std::string ContentsOf(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

}  // namespace qs::campaign
