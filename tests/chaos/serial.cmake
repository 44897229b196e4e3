# Under TSan this test takes a minute, and needs every core for much of that time.
set_tests_properties(Launch.SixtyFourProcessesSurviveAKill PROPERTIES RUN_SERIAL TRUE)
