"""What both APIs stand on: joining and leaving a job, making teams, and surviving failures."""
