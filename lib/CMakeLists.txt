# Each folder depends only on those listed before it.
add_library(qs STATIC
  base/address.cc base/atomic_words.cc base/clock.cc base/compression.cc base/executor.cc
  base/hash.cc base/http_client.cc base/names.cc base/per_thread.cc base/token_file.cc

  read/bloom.cc read/hot_table.cc read/key_filter.cc

  storage/database.cc storage/directory.cc storage/engine.cc storage/hints.cc storage/lineage.cc
  storage/log_entry.cc storage/memory_pool.cc storage/meta.cc storage/record.cc
  storage/space_watch.cc storage/transaction.cc storage/tuning.cc

  node/batch.cc node/children.cc node/core.cc node/filter_keeper.cc node/history.cc
  node/housekeeper.cc node/leases.cc node/log_holds.cc node/reads.cc node/root_writer.cc
  node/saved_filter.cc node/scan.cc node/stats.cc node/stored.cc node/watch.cc

  discovery/address_book.cc discovery/consul.cc discovery/dns.cc discovery/node_hooks.cc

  replication/chunk.cc replication/feed.cc replication/follower.cc replication/intake.cc
  replication/parent_choice.cc replication/peer_set.cc replication/publisher.cc replication/scout.cc
  replication/snapshot.cc

  proxy/eviction_policy.cc proxy/evictor.cc proxy/fetch_call.cc proxy/fetcher.cc proxy/relay.cc
  proxy/replica_pool.cc proxy/tracker.cc proxy/value_cache.cc

  rpc/access_policy.cc rpc/client.cc rpc/connection.cc rpc/data_service.cc rpc/failover.cc
  rpc/grpc_link.cc rpc/messages.cc rpc/reception.cc rpc/remote_node.cc rpc/replication_service.cc
  rpc/server.cc rpc/tls.cc rpc/unix_socket.cc rpc/write_streams.cc

  etcd/etcd_client.cc etcd/etcd_root.cc etcd/ledger.cc

  archive/archive_link.cc archive/archiver.cc archive/bucket.cc archive/cache.cc
  archive/chunk_store.cc archive/current_copy.cc archive/file_bucket.cc archive/files.cc
  archive/format.cc archive/retention.cc archive/s3_bucket.cc archive/source.cc archive/upkeep.cc

  api/assembly.cc api/get.cc api/node.cc api/recovery.cc

  $<TARGET_OBJECTS:qs_proto>)
add_library(qs::qs ALIAS qs)
target_compile_features(qs PUBLIC cxx_std_20)
target_include_directories(qs PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(qs
  PUBLIC absl::status absl::statusor absl::strings absl::time Threads::Threads
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::synchronization fmt::fmt gRPC::grpc++
          c-ares::cares CURL::libcurl
          OpenSSL::SSL protobuf::libprotobuf RocksDB::rocksdb-shared zstd::libzstd_shared)

add_library(qs_testing STATIC testing/cluster.cc testing/network.cc)
add_library(qs::testing ALIAS qs_testing)
set_target_properties(qs_testing PROPERTIES EXPORT_NAME testing)
target_link_libraries(qs_testing PUBLIC qs PRIVATE fmt::fmt protobuf::libprotobuf)

# What a target needs to include the headers under lib/.
find_path(QS_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(qs_internal INTERFACE)
add_dependencies(qs_internal qs_proto_sources)
target_include_directories(qs_internal INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(qs_internal SYSTEM INTERFACE
  ${PROJECT_BINARY_DIR}/proto ${QS_XXHASH_INCLUDE_DIR})
target_link_libraries(qs_internal INTERFACE absl::flat_hash_map fmt::fmt protobuf::libprotobuf)

foreach(target qs qs_testing)
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:qs_internal>)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Position-independent code would otherwise forgo inlining.
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  qs_enable_warnings(${target})
endforeach()
