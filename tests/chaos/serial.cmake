# Under TSan it needs both cores for a third of its minute.
set_tests_properties(Launch.SixtyFourProcessesSurviveAKill PROPERTIES RUN_SERIAL TRUE)
