// Each command with its flags.
#include <memory>
#include <optional>
#include <string>

#include "cli/command_line.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "formats/csv.h"
#include "serve/serve.h"

namespace qs::program {
namespace {

constexpr const char* kJsonLines = "Print one JSON object a line";

template <typename Member>
CLI::Option* AddMoment(CLI::App& command, const std::string& name, Member& member,
                       const std::string& help) {
  return AddParsed(command, name, member, ParseMoment, help)->type_name("WHEN");
}

// For a flag whose empty value differs from its absence.
CLI::Option* AddOptionalText(CLI::App& command, const std::string& name,
                             std::optional<std::string>& member, const std::string& placeholder,
                             const std::string& help) {
  return command
      .add_option_function<std::string>(
          name, [&member](const std::string& text) { member = text; }, help)
      ->type_name(placeholder);
}

CLI::Option* AddDeleteGuard(CLI::App& command, DeleteGuard& member, const std::string& help) {
  return AddParsed(command, "--max-delete", member, DeleteGuard::Parse, help)->type_name("N|N%");
}

void AddInit(CommandLine& line) {
  CLI::App& init = line.Add("init", "Create an empty database for a root to serve",
                            "qs init --dir data\n  qs init --dir data --db flags");
  line.variables().Add(AddText(init, "--dir", line.target().dir, "DIR", "Where to keep it"),
                       "QS_DIR");
  line.AddDatabaseName(init);
  line.BindTarget(init, RunInit);
}

void AddKeyCommands(CommandLine& line) {
  const std::string if_index = "Only if the key was last written at this index; 0 for absent";
  CLI::App& put =
      line.Add("put", "Set a key, and print the write's index",
               "qs put --dir data greeting hello\n  qs put --dir data logo - < logo.png");
  WriteArgs& put_args = line.Bind(put, RunPut);
  AddRequired(put, "KEY", put_args.key, "Put -- before a key or value that starts with a dash");
  AddRequired(put, "VALUE", put_args.value, "The value, or - to read standard input");
  AddNumber(put, "--if-index", put_args.if_index, if_index);
  AddTime(put, "--ttl", put_args.ttl, "Have the root delete the key after this time");
  line.AddMessage(put);

  CLI::App& get = line.Add("get", "Print a key's exact bytes", "qs get --dir data greeting");
  GetArgs& get_args = line.Bind(get, RunGet);
  AddRequired(get, "KEY", get_args.key, "The key");
  AddMoment(get, "--at", get_args.at, "Read as of this index or time");
  AddNumber(get, "--wait-for", get_args.wait_for, "First wait until the node has this index");
  AddTime(get, "--max-age", get_args.max_age, "Fail if the node's view may be older");
  get.get_option("--max-age")->excludes("--at");

  CLI::App& first = line.Add("first", "Print the first of several keys that exists, and its value",
                             "qs first --dir data www.example.com example.com com");
  FirstArgs& first_args = line.Bind(first, RunFirst);
  AddWords(first, "KEY", first_args.keys, "The keys, the best match first")->required();
  AddTime(first, "--max-age", first_args.max_age, "Fail if the node's view may be older");
  first.add_flag("--json", first_args.json, "Print a JSON object");

  CLI::App& del =
      line.Add("del", "Delete a key, and print the write's index",
               "qs del --dir data greeting\n  qs del --dir data --prefix old/ --dry-run");
  WriteArgs& del_args = line.Bind(del, RunDel);
  AddRequired(del, "KEY", del_args.key, "The key");
  AddNumber(del, "--if-index", del_args.if_index, if_index);
  del.add_flag("--prefix", del_args.prefix, "Delete every key that starts with KEY")
      ->excludes("--if-index");
  AddDeleteGuard(del, del_args.max_delete, "Let --prefix delete this much of the database (10%)")
      ->needs("--prefix");
  del.add_flag("--dry-run", del_args.dry_run, "List what --prefix would delete")->needs("--prefix");
  line.AddMessage(del);

  CLI::App& scan =
      line.Add("scan", "List keys and values in order", "qs scan --dir data users/ --limit 10");
  ScanArgs& scan_args = line.Bind(scan, RunScan);
  AddText(scan, "PREFIX", scan_args.range.prefix, "", "Only keys that start with this");
  AddText(scan, "--begin", scan_args.range.begin, "KEY", "Leave out the keys below this one");
  AddText(scan, "--end", scan_args.range.end, "KEY", "Leave out this key and those above it");
  AddNumber(scan, "--limit", scan_args.range.limit, "At most this many keys");
  scan.add_flag("--reverse", scan_args.range.reverse, "List from the last key down");
  scan.add_flag("--keys-only", scan_args.range.keys_only, "Leave out the values");
  scan.add_flag("--json", scan_args.json, kJsonLines);

  CLI::App& watch = line.Add("watch", "Print the contents, then each change as it happens",
                             "qs watch --server unix:qs.sock flags/ --after now");
  WatchArgs& watch_args = line.Bind(watch, RunWatch);
  AddText(watch, "PREFIX", watch_args.prefix, "", "Only keys that start with this");
  AddText(watch, "--after", watch_args.after, "PLACE",
          "Only changes after INDEX, GENERATION_ID:INDEX, a cursor that watch printed, or now");
  AddTime(watch, "--max-age", watch_args.max_age, "Fail once the node's view may be older");
  watch.add_flag("--keys-only", watch_args.keys_only, "Leave out the values");
  watch.add_flag("--json", watch_args.json, kJsonLines);
}

void AddHistoryCommands(CommandLine& line) {
  CLI::App& history =
      line.Add("history", "List a key's versions, newest first", "qs history --dir data greeting");
  HistoryArgs& history_args = line.Bind(history, RunHistory);
  AddRequired(history, "KEY", history_args.key, "The key");
  AddNumber(history, "--limit", history_args.limit, "At most this many versions");
  history.add_flag("--json", history_args.json, kJsonLines);

  CLI::App& log = line.Add("log", "List writes with their time, author and message, newest first",
                           "qs log --dir data flags/ --since 2d --author ci");
  LogArgs& log_args = line.Bind(log, RunLog);
  AddText(log, "PREFIX", log_args.prefix, "", "Only writes to keys that start with this");
  AddOptionalText(log, "--author", log_args.author, "NAME", "Only this author's");
  AddMoment(log, "--since", log_args.since, "From this index or time on");
  AddMoment(log, "--until", log_args.until, "Up to this index or time");
  AddNumber(log, "--limit", log_args.limit, "At most this many writes, or 0 for all (100)");
  AddNumber(log, "--max-keys", log_args.max_keys, "Name at most this many keys of each (10)");
  log.add_flag("--json", log_args.json, kJsonLines);

  CLI::App& diff = line.Add("diff", "Show what differs between two indexes or times",
                            "qs diff --dir data 41 45\n  qs diff --dir data 2h");
  SpanArgs& diff_args = line.Bind(diff, RunDiff);
  AddMoment(diff, "FROM", diff_args.first, "The older index or time")->required();
  AddMoment(diff, "TO", diff_args.last, "The newer one, if not now");
  diff.add_flag("--json", diff_args.json, kJsonLines);

  CLI::App& revert =
      line.Add("revert", "Undo writes with one new write",
               "qs revert --dir data 42 45\n  qs revert --dir data 2030-01-31T09:30:00Z");
  SpanArgs& revert_args = line.Bind(revert, RunRevert);
  AddMoment(revert, "FIRST", revert_args.first,
            "The index of the write to undo, or a time to undo every write since")
      ->required();
  AddMoment(revert, "LAST", revert_args.last, "Undo the writes through this index or time");
  line.AddMessage(revert);
}

void AddImport(CommandLine& line) {
  CLI::App& load =
      line.Add("import", "Load a file of records or settings, or a directory tree",
               "qs import --dir data users.csv --key-column id --value-column email\n"
               "  qs import --dir data flags.yaml --prefix flags/ --sync flags/ --dry-run");
  ImportArgs& args = line.Bind(load, RunImport);
  AddRequired(load, "FILE", args.file, "The file or directory, or - for standard input");
  AddParsed(
      load, "--format", args.format, ParseFormat,
      "jsonl, csv, tsv, list, hosts, env, json, yaml, consul or etcd; without it, the name decides")
      ->type_name("NAME");
  AddText(load, "--prefix", args.prefix, "PREFIX", "Put this before every key");
  AddText(load, "--key-column", args.columns.key, "NAME", "The keys' column or field (key)");
  AddText(load, "--value-column", args.columns.value, "NAME",
          "The values' column or field (value)");
  load.add_flag("--no-header", args.no_header, "Every row is a key and a value")
      ->excludes("--key-column", "--value-column");
  AddParsed(load, "--delimiter", args.delimiter, ParseDelimiter,
            "What separates a table's cells: one character, or tab")
      ->type_name("CHAR");
  load.add_flag("--no-quotes", args.no_quotes, "A quote in a table is only text");
  load.add_flag("--strip-apostrophes", args.strip_apostrophes,
                "Drop the apostrophe from a table's cells such as '=1 and '+1");
  AddOptionalText(load, "--sync", args.sync_prefix, "PREFIX",
                  "Make the keys under PREFIX equal the file, in one write");
  AddDeleteGuard(load, args.max_delete, "Let --sync delete this many keys (10%)")->needs("--sync");
  load.add_flag("--allow-parts", args.allow_parts,
                "Let --sync take several writes if one cannot hold the difference")
      ->needs("--sync");
  load.add_flag("--dry-run", args.dry_run, "Check the file and say what would change");
  line.AddMessage(load);
}

void AddExport(CommandLine& line) {
  CLI::App& dump = line.Add(
      "export", "Print every key and value in key order, or write them as files",
      "qs export --dir data --output data.jsonl\n"
      "  qs export --server unix:qs.sock nginx/ --to-dir conf --watch --exec 'nginx -s reload'");
  ExportArgs& args = line.Bind(dump, RunExport);
  AddText(dump, "PREFIX", args.prefix, "", "Only keys that start with this");
  AddText(dump, "--output", args.output, "FILE", "Write this file whole, or not at all")
      ->check(RefuseEmpty);
  AddParsed(dump, "--format", args.format, ParseExportFormat,
            "Without it, JSON Lines, unless FILE is .csv or .tsv")
      ->type_name("jsonl|csv|tsv");
  dump.add_flag("--drop-ttl", args.drop_ttl, "Leave out when keys expire");
  AddText(dump, "--to-dir", args.to_dir, "DIR",
          "Write a file for each key, and swap them in at once")
      ->check(RefuseEmpty)
      ->excludes("--output", "--format");
  dump.add_flag("--watch", args.watch, "Keep DIR up to date")->needs("--to-dir");
  AddText(dump, "--exec", args.exec, "COMMAND", "Run this shell command after each change of DIR")
      ->check(RefuseEmpty)
      ->needs("--to-dir");
}

void AddWorkingSet(CommandLine& line) {
  const auto args = std::make_shared<WorkingSetArgs>();
  CLI::App& sizes = line.Add("working-set", "Show a proxy's hit ratio at each cache size",
                             "qs working-set access.log");
  AddRequired(sizes, "FILE", args->file, "One key a line, or - for standard input");
  sizes.add_flag("--json", args->json, "Print a list of {share, hit_ratio}");
  line.BindAction(sizes, [args] { return RunWorkingSet(*args); });
}

void AddNodeCommands(CommandLine& line) {
  CLI::App& status = line.Add("status", "Show a node's role, position, sizes and peers",
                              "qs status --server unix:qs.sock --json");
  status.add_flag("--json", line.Bind(status, RunStatus).json, "Print one flat JSON object");

  CLI::App& topology =
      line.Add("topology", "Draw the replication tree below a server; ask the root for all of it",
               "qs topology --server unix:root.sock\n  qs topology --server unix:root.sock --dot | "
               "dot -Tsvg > tree.svg");
  TopologyArgs& topology_args = line.Bind(topology, RunTopology);
  topology.add_flag("--dot", topology_args.dot, "Print Graphviz");
  topology.add_flag("--json", topology_args.json, kJsonLines)->excludes("--dot");

  CLI::App& verify = line.Add("verify", "Check every file and value, and compare two nodes",
                              "qs verify --server unix:root.sock --against unix:proxy.sock");
  VerifyArgs& verify_args = line.Bind(verify, RunVerify);
  AddText(verify, "--against", verify_args.against_server, "ADDR", "Compare with this server")
      ->check(RefuseEmpty);
  AddText(verify, "--against-dir", verify_args.against_dir, "DIR", "Compare with this directory")
      ->check(RefuseEmpty)
      ->excludes("--against");

  CLI::App& backup =
      line.Add("backup", "Copy every database of a root or replica, or one with --db",
               "qs backup --server unix:qs.sock monday");
  AddRequired(backup, "BACKUP", line.Bind(backup, RunBackup).backup,
              "A missing or empty directory");

  const std::string generation = "Start at least this generation";
  CLI::App& restore =
      line.Add("restore", "Make a new root of every database in a backup or an archive",
               "qs restore monday --dir data\n  qs restore s3://bucket/prefix --dir data");
  RecoveryArgs& restore_args = line.Bind(restore, RunRestore);
  AddRequired(restore, "BACKUP", restore_args.backup, "What qs backup wrote, or an archive's URL");
  AddNumber(restore, "--at", restore_args.at, "Restore an archive as of this index");
  AddNumber(restore, "--min-generation", restore_args.min_generation, generation);

  CLI::App& promote =
      line.Add("promote", "Make a replica the root", "qs promote --server unix:qs.sock");
  AddNumber(promote, "--min-generation", line.Bind(promote, RunPromote).min_generation, generation);

  CLI::App& repair = line.Add("repair", "Save what is left of a damaged root, as a last resort",
                              "qs repair --dir data");
  RecoveryArgs& repair_args = line.Bind(repair, RunRepair);
  AddNumber(repair, "--min-generation", repair_args.min_generation, generation);
  repair.add_flag("--last-copy", repair_args.last_copy,
                  "Make a root even of a replica, or a root on etcd");
}

void AddServe(CommandLine& line) {
  const auto args = std::make_shared<ServeArgs>();
  CLI::App& serve = line.Add(
      "serve", "Run a root, replica, proxy or an archive's cache",
      "qs serve --role root --dir data --listen unix:root.sock\n"
      "  qs serve --role proxy --dir cache --listen unix:proxy.sock --upstream unix:root.sock\n\n"
      "A root's directory must hold a database; qs init creates one. Each setting is also a key\n"
      "of the --config file. Sizes and times read as 200GiB and 500ms.");
  line.variables().Add(
      AddText(serve, "--config", args->config_file, "FILE", "Read settings from this YAML file"),
      "QS_CONFIG");
  serve.add_flag("--check", args->check, "Validate and print the settings, then exit");
  serve.add_flag("--list-settings", args->list_settings, "Print the reference as Markdown");
  for (const Setting& setting : SettingTable()) {
    const std::string flag = fmt::format("--{}", setting.name);
    std::string help(setting.help);
    if (setting.is_list()) help += " Repeatable.";
    if (!setting.is_switch() && !setting.Default().empty()) help += " (" + setting.Default() + ")";
    CLI::Option* option =
        setting.is_switch() ? serve.add_flag(flag)
                            : serve.add_option(flag)->type_name(std::string(setting.Placeholder()));
    option->description(help)->take_all()->group(setting.of_process() ? "Process" : "Database");
    line.variables().Add(option, setting.EnvironmentName());
  }
  line.BindAction(serve, [&line, &serve, args] {
    for (const Setting& setting : SettingTable()) {
      const std::string flag = fmt::format("--{}", setting.name);
      const CLI::Option* option = serve.get_option(flag);
      if (option->count() == 0) continue;
      Given& given = args->flags[&setting] = {option->results(), flag};
      if (!line.variables().Supplied(option)) continue;
      given.origin = setting.EnvironmentName();
      if (setting.is_list()) given.values = SplitAddresses(given.values[0]);
    }
    return RunServe(*args);
  });
}

}  // namespace

void AddCommands(CommandLine& line) {
  AddInit(line);
  AddKeyCommands(line);
  AddHistoryCommands(line);
  AddImport(line);
  AddExport(line);
  AddWorkingSet(line);
  AddNodeCommands(line);
  AddServe(line);
}

}  // namespace qs::program
