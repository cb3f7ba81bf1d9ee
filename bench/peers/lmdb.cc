#include "bench/peers/lmdb.h"

#include <lmdb.h>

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
  CheckLmdb(mdb_env_open(env, dir.c_str(), 0, 0600));
}

void Lmdb::Load(const Synthetic& data) {
  constexpr size_t kTransactionKeys = 100'000;
  for (size_t next = 0; next < data.keys;) {
    MDB_txn* begun = nullptr;
    CheckLmdb(mdb_txn_begin(env_.get(), nullptr, 0, &begun));
    std::unique_ptr<MDB_txn, decltype(&mdb_txn_abort)> transaction(begun, mdb_txn_abort);
    MDB_dbi table = 0;
    CheckLmdb(mdb_dbi_open(begun, nullptr, 0, &table));
    do {
      const Record record = data.At(next);
      MDB_val key = View(record.key);
      MDB_val value = View(record.value);
      CheckLmdb(mdb_put(begun, table, &key, &value, MDB_APPEND));
    } while (++next < data.keys && next % kTransactionKeys != 0);
    CheckLmdb(mdb_txn_commit(transaction.release()));
  }
}

void Lmdb::MapEveryPage() const {
  const Transaction read = BeginRead();
  MDB_cursor* cursor = nullptr;
  CheckLmdb(mdb_cursor_open(read.transaction_.get(), read.table_, &cursor));
  for (MDB_val key, value; mdb_cursor_get(cursor, &key, &value, MDB_NEXT) == MDB_SUCCESS;) {
  }
  mdb_cursor_close(cursor);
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

}  // namespace qs::bench
