# The soak's supervisor and worker. They have no sanitizer, since they measure their own memory.

if(NOT COMMAND link_as_user)
	return()
endif()

sources_of(supervisor_sources tests/soak)
sources_of(worker_sources tests/soak/worker)
add_program(soak.soak tests/soak ${supervisor_sources})
add_program(soak.worker tests/soak ${worker_sources} tests/soak/holdings.c)
link_as_user(soak.worker example_support ${ISAL_LIBRARY} pthread)
add_dependencies(soak.soak soak.worker)
