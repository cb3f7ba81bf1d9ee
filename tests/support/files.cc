#include "tests/support/files.h"

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <system_error>

namespace qs::test {

namespace fs = std::filesystem;

TempDir::TempDir() : path_(fs::temp_directory_path() / "qs-test-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), path_);
  }
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string WriteFile(const std::string& path, std::string_view contents) {
  const std::string staged = path + ".new";
  std::ofstream out;
  out.exceptions(std::ios::failbit | std::ios::badbit);
  out.open(staged, std::ios::binary);
  fs::permissions(staged, fs::perms::owner_read | fs::perms::owner_write);
  out << contents;
  out.close();
  fs::rename(staged, path);
  return path;
}

std::string ReadFile(const std::string& path) {
  std::ifstream in;
  in.exceptions(std::ios::failbit | std::ios::badbit);
  in.open(path, std::ios::binary);
  std::ostringstream contents;
  contents << in.rdbuf();
  return contents.str();
}

std::string GenerateToken() {
  std::random_device random;
  std::string token(32, '0');
  for (char& digit : token) digit = "0123456789abcdef"[random() % 16];
  return token;
}

std::string WriteTokenFile(const std::string& path, std::string_view rights) {
  return WriteFile(path, GenerateToken() + " " + std::string(rights) + "\n");
}

}  // namespace qs::test
