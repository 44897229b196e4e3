# Under TSan it needs both cores for much of its minute.
set_tests_properties(Launch.SixtyFourProcessesSurviveAKill PROPERTIES RUN_SERIAL TRUE)
