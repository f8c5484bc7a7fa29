"""Who is in the group: joining it, agreeing on losses, meeting in barriers, and ending."""
