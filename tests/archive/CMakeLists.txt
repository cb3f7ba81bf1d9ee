# These use a directory as the bucket. S3 and the cache's HTTP are tested through the program.
qs_add_test(archive_test archive_test.cc aws_test.cc damage_test.cc format_test.cc
  shortage_test.cc)
target_link_libraries(archive_test PRIVATE qs_internal)
