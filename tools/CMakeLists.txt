add_subdirectory(chaos)

regroup_program(regroup_cli
  SOURCES coordinator_command.cpp ctl_command.cpp job_selection.cpp launcher/coordinator_handle.cpp
          launcher/launcher.cpp launcher/outlet.cpp launcher/output.cpp launcher/process.cpp
          launcher/run_folder.cpp launcher/scratch_folder.cpp run_command.cpp
          main.cpp checkpoint_command.cpp mesh_command.cpp table.cpp
          metrics/exposition.cpp metrics/server.cpp status_commands.cpp
          report/clocks.cpp report/history.cpp report/incidents.cpp report/json.cpp
          report/lanes.cpp report/page.cpp report/page_style.cpp report/sources.cpp
          report/timeline.cpp report/wording.cpp report_commands.cpp
          chaos/cluster.cpp chaos/driver.cpp chaos/footprint.cpp chaos/network.cpp
          chaos/summary.cpp chaos_command.cpp
  LINKS regroup_base regroup_chaos regroup_checkpoint regroup_control regroup_mesh regroup_trace
        CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::httplib)
set_target_properties(regroup_cli PROPERTIES OUTPUT_NAME regroup)
# Parsing a command line takes no time, and optimising CLI11 takes a long one.
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_OPTIONS -O0
  COMPILE_DEFINITIONS REGROUP_VERSION="${PROJECT_VERSION}")
