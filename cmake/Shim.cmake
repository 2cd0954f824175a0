# The path shim, and the skeleton of empty files that gives its trees their shape.

# Other libraries' constructors call the shim before a sanitizer's runtime is ready, so it has none.
sources_of(shim_sources src/shim)
add_library(shim SHARED ${shim_sources} src/base/gid_table.c src/base/persona.c)
set_target_properties(shim PROPERTIES OUTPUT_NAME uroce-shim C_VISIBILITY_PRESET hidden)
# Fortified headers define some of the wrapped functions inline.
target_compile_options(shim PRIVATE -U_FORTIFY_SOURCE)
target_link_options(shim PRIVATE LINKER:--no-undefined)
add_preload_link(liburoce-shim.so)

# src/shim/attributes.c has the content of each file.
function(add_skeleton device_name)
	set(root "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/skeleton/${device_name}")
	set(device sys/class/infiniband/${device_name})
	set(verbs sys/class/infiniband_verbs)

	set(files dev/infiniband/uverbs0 dev/infiniband/rdma_cm ${verbs}/abi_version
		${verbs}/uverbs0/abi_version ${verbs}/uverbs0/ibdev)
	foreach(name board_id fw_ver hca_type hw_rev node_desc node_guid node_type sys_image_guid
			device/local_cpulist device/local_cpus device/numa_node)
		list(APPEND files ${device}/${name})
	endforeach()
	foreach(name lid lid_mask_count link_layer phys_state pkeys/0 rate sm_lid sm_sl state)
		list(APPEND files ${device}/ports/1/${name})
	endforeach()
	foreach(index RANGE 31)
		foreach(folder gids gid_attrs/ndevs gid_attrs/types)
			list(APPEND files ${device}/ports/1/${folder}/${index})
		endforeach()
	endforeach()

	file(MAKE_DIRECTORY "${root}/${device}/device/net/uroce-main-interface")
	list(TRANSFORM files PREPEND "${root}/")
	foreach(path IN LISTS files)
		if(NOT EXISTS "${path}")
			file(WRITE "${path}" "")
		endif()
	endforeach()
	file(CHMOD ${files} PERMISSIONS OWNER_READ GROUP_READ WORLD_READ)
endfunction()

# One for each persona of src/base/persona.c.
add_skeleton(uroce0)
add_skeleton(mlx5_0)
