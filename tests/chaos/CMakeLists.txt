add_executable(cuev-chaos actor.cpp actor_stream.cpp main.cpp supervisor.cpp)
target_link_libraries(cuev-chaos PRIVATE cuev::cuev cuev_driver CLI11::CLI11)

function(cuev_register_chaos label mode kills)
  add_test(NAME ${label}.Chaos.${mode} COMMAND cuev-chaos --mode ${mode} --kills ${kills})
  set_tests_properties(${label}.Chaos.${mode} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 600 ${ARGN})
endfunction()
cuev_register_chaos(host host 200)
foreach(mode counter ipc)
  cuev_register_chaos(sim ${mode} 40 ENVIRONMENT ${use_simulator} ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)
  # It checks the GPU's free memory.
  cuev_register_chaos(gpu ${mode} 10 RUN_SERIAL ON)
endforeach()
