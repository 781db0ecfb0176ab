"""What both APIs share above the collectives: joining and leaving a job, groups, and new teams."""
