# The tests that `make races` runs: those that start threads, and some that keep the engine busy.

set(busy_engine dc dc_streams dca_ageing rc_errors retries srq ud windows)

# In these it is rdma_cm that starts a thread.
set(cm_thread cm_connections cm_xrc)

# These options have code of their own on the data path.
set(changes behaviour.test_changes_under_traffic)
add_behaviour_run(${changes}.strict ${changes} --strict)
add_behaviour_run(${changes}.strict.wire ${changes} --strict --wire)
add_behaviour_run(behaviour.test_threads.explain behaviour.test_threads --explain)

add_custom_target(race-programs)
foreach(target IN LISTS unit_tests behaviour_tests)
	get_target_property(main ${target} SOURCES)
	file(STRINGS "${main}" starts REGEX "background_start|pthread_create")
	string(REPLACE "behaviour.test_" "" name ${target})
	if(starts AND name MATCHES "^fast_memory")
		set(runs ${target})
	elseif(starts OR name IN_LIST cm_thread)
		set(runs ${target} ${target}.wire ${target}.fast ${target}.dca)
	elseif(name IN_LIST busy_engine)
		set(runs ${target}.wire)
	else()
		continue()
	endif()
	add_dependencies(race-programs ${target})
	list(APPEND runs ${target}.strict ${target}.strict.wire ${target}.explain)
	foreach(run IN LISTS runs)
		if(TEST ${run})
			# A child that is killed has no exit status to report with.
			set_tests_properties(${run} PROPERTIES LABELS races
				ENVIRONMENT TSAN_OPTIONS=die_after_fork=0
				FAIL_REGULAR_EXPRESSION ThreadSanitizer)
		endif()
	endforeach()
endforeach()
