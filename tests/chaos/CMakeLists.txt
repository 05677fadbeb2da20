add_executable(cuev-chaos
  actor.cpp actor_stream.cpp checks.cpp main.cpp queue_actor.cpp queue_supervisor.cpp supervisor.cpp testbed.cpp)
target_link_libraries(cuev-chaos PRIVATE cuev::cuev cuev_driver CLI11::CLI11)

function(cuev_register_chaos label mode kills queue_kills)
  set(name ${label}.Chaos.${mode})
  add_test(NAME ${name} COMMAND cuev-chaos --mode ${mode} --kills ${kills})
  add_test(NAME ${name}.queue COMMAND cuev-chaos --queue --mode ${mode} --kills ${queue_kills})
  set_tests_properties(${name} ${name}.queue PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 600 ${ARGN})
endfunction()
cuev_register_chaos(host host 200 100)
foreach(mode counter ipc)
  cuev_register_chaos(sim ${mode} 40 30
    ENVIRONMENT ${use_simulator} ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)
  # It checks the GPU's free memory.
  cuev_register_chaos(gpu ${mode} 10 12 RUN_SERIAL ON)
endforeach()
