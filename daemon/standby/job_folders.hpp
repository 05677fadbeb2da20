// The folders in /dev/shm where daemons keep a Slurm job's state between its steps (job_store.hpp).
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace cuev::daemon {

// Empty outside a Slurm job.
std::string slurm_job();

// Those of this run of this job, for one socket. A job that Slurm has requeued starts with none.
std::vector<std::filesystem::path> job_folders_of(const std::string& socket);
std::filesystem::path job_folder_for(const std::string& socket, std::uint64_t table);

// Whether a daemon, a standby or a client still has the folder's table.
bool is_in_use(const std::filesystem::path& folder);

// Undoes what another job's daemon may have noted on finding the folder unused.
void note_use_of(const std::filesystem::path& folder);

void remove_job_folder(const std::filesystem::path& folder) noexcept;

// Nothing of a job runs at its end, so the user's later jobs clean up after it. This returns at once, since
// Slurm may be slow to answer.
void start_removing_folders_of_ended_jobs();

}  // namespace cuev::daemon
