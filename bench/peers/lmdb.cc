#include "bench/peers/lmdb.h"

#include <lmdb.h>
#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <stdexcept>

namespace qs::bench {
namespace {

void CheckLmdb(int code) {
  if (code != MDB_SUCCESS) throw std::runtime_error(std::string("LMDB: ") + mdb_strerror(code));
}

MDB_val View(std::string_view bytes) { return {bytes.size(), const_cast<char*>(bytes.data())}; }

}  // namespace

Lmdb::Lmdb(const std::string& dir) {
  constexpr size_t kMapBytes = size_t{256} << 30;  // Address space, not disk.
  std::filesystem::create_directories(dir);
  MDB_env* env = nullptr;
  CheckLmdb(mdb_env_create(&env));
  env_.reset(env, mdb_env_close);
  CheckLmdb(mdb_env_set_mapsize(env, kMapBytes));
  CheckLmdb(mdb_env_open(env, dir.c_str(), MDB_NOTLS, 0600));
}

void Lmdb::Load(size_t count, const std::function<Record(size_t)>& record_at) {
  constexpr size_t kTransactionKeys = 100'000;
  for (size_t next = 0; next < count;) {
    MDB_txn* begun = nullptr;
    CheckLmdb(mdb_txn_begin(env_.get(), nullptr, 0, &begun));
    std::unique_ptr<MDB_txn, decltype(&mdb_txn_abort)> transaction(begun, mdb_txn_abort);
    MDB_dbi table = 0;
    CheckLmdb(mdb_dbi_open(begun, nullptr, 0, &table));
    do {
      const Record record = record_at(next);
      MDB_val key = View(record.key);
      MDB_val value = View(record.value);
      CheckLmdb(mdb_put(begun, table, &key, &value, MDB_APPEND));
    } while (++next < count && next % kTransactionKeys != 0);
    CheckLmdb(mdb_txn_commit(transaction.release()));
  }
}

void Lmdb::MapEveryPage() const {
  const Cursor cursor = NewCursor();
  const char* low = nullptr;
  const char* high = nullptr;
  for (MDB_val key, value; mdb_cursor_get(cursor.cursor_.get(), &key, &value, MDB_NEXT) == 0;) {
    const char* const bytes = static_cast<const char*>(value.mv_data);
    low = low == nullptr ? bytes : std::min(low, bytes);
    high = std::max(high, bytes + value.mv_size);
  }
  // Where the user may, this keeps the kernel from unmapping the pages again once they are idle.
  mlock(low, high - low);
}

Lmdb::Cursor Lmdb::NewCursor() const {
  Cursor cursor;
  cursor.read_ = BeginRead();
  MDB_cursor* opened = nullptr;
  CheckLmdb(mdb_cursor_open(cursor.read_.transaction_.get(), cursor.read_.table_, &opened));
  cursor.cursor_.reset(opened, mdb_cursor_close);
  return cursor;
}

size_t Lmdb::Cursor::Read(std::string_view start, bool reverse, size_t most, Record& item) const {
  MDB_val key = View(start);
  MDB_val value;
  int code = mdb_cursor_get(cursor_.get(), &key, &value, MDB_SET_RANGE);
  if (reverse) code = mdb_cursor_get(cursor_.get(), &key, &value, MDB_PREV);
  size_t count = 0;
  while (code == MDB_SUCCESS) {
    item.key.assign(static_cast<const char*>(key.mv_data), key.mv_size);
    item.value.assign(static_cast<const char*>(value.mv_data), value.mv_size);
    if (++count == most) break;
    code = mdb_cursor_get(cursor_.get(), &key, &value, reverse ? MDB_PREV : MDB_NEXT);
  }
  if (code != MDB_NOTFOUND) CheckLmdb(code);
  return count;
}

Lmdb::Transaction Lmdb::BeginRead() const {
  MDB_txn* begun = nullptr;
  CheckLmdb(mdb_txn_begin(env_.get(), nullptr, MDB_RDONLY, &begun));
  Transaction read;
  read.transaction_.reset(begun, mdb_txn_abort);
  CheckLmdb(mdb_dbi_open(begun, nullptr, 0, &read.table_));
  return read;
}

bool Lmdb::Transaction::operator()(std::string_view key) const {
  MDB_val wanted = View(key);
  MDB_val value;
  const int code = mdb_get(transaction_.get(), table_, &wanted, &value);
  if (code == MDB_NOTFOUND) return false;
  CheckLmdb(code);
  return true;
}

bool Lmdb::Transaction::Copy(std::string_view key, std::string& value) const {
  MDB_val wanted = View(key);
  MDB_val found;
  const int code = mdb_get(transaction_.get(), table_, &wanted, &found);
  if (code == MDB_NOTFOUND) return false;
  CheckLmdb(code);
  value.assign(static_cast<const char*>(found.mv_data), found.mv_size);
  return true;
}

}  // namespace qs::bench
