add_subdirectory(chaos)

regroup_program(regroup_cli
  SOURCES main.cpp chaos_command.cpp checkpoint_command.cpp coordinator_command.cpp job_commands.cpp
          job_selection.cpp mesh_command.cpp report_commands.cpp run_command.cpp table.cpp
          chaos/cluster.cpp chaos/disk.cpp chaos/driver.cpp chaos/etcd_server.cpp
          chaos/footprint.cpp chaos/network.cpp chaos/summary.cpp
          launcher/coordinator_handle.cpp launcher/foreign_program.cpp launcher/fork_server.cpp
          launcher/job_state.cpp launcher/launcher.cpp launcher/output_relay.cpp
          launcher/output_writer.cpp launcher/process.cpp launcher/rendezvous.cpp
          launcher/restart_policy.cpp launcher/run_folder.cpp launcher/scratch_folder.cpp
          launcher/torchrun.cpp launcher/worker_logs.cpp
          metrics/exposition.cpp metrics/server.cpp
          report/clocks.cpp report/history.cpp report/incidents.cpp report/journals.cpp
          report/json.cpp report/member_records.cpp report/page.cpp report/page_style.cpp
          report/text.cpp report/timeline.cpp
  LINKS regroup_base regroup_chaos regroup_checkpoint regroup_control regroup_mesh regroup_trace
        CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::httplib)
set_target_properties(regroup_cli PROPERTIES OUTPUT_NAME regroup)
# Parsing a command line takes no time, and optimising CLI11 takes a long one.
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_OPTIONS -O0
  COMPILE_DEFINITIONS REGROUP_VERSION="${PROJECT_VERSION}")
