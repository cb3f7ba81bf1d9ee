// Temporary directories and the files that tests put in them.
#pragma once

#include <string>
#include <string_view>

namespace qs::test {

// A new, empty directory that is removed with all it holds.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::string& path() const { return path_; }
  // The path of `name` inside it. Nothing is created.
  std::string operator/(std::string_view name) const { return path_ + "/" + std::string(name); }

 private:
  std::string path_;
};

// Replaces the file in one step, with one that only its owner can read. Returns `path`.
std::string WriteFile(const std::string& path, std::string_view contents);
std::string ReadFile(const std::string& path);

// 32 random hexadecimal digits.
std::string GenerateToken();

// Writes a file with one new token that has `rights`. Returns `path`.
std::string WriteTokenFile(const std::string& path, std::string_view rights = "read,write");

}  // namespace qs::test
